"""The part of Harbor's task.toml that we act on. Fields that change nothing here are ignored."""

import math
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from agentenv_gym.settings import MAX_TIMEOUT_SECONDS, MIN_DISK_MIB, MIN_MEMORY_MIB

TESTS = "/tests"
LOGS = "/logs/verifier"
ARTIFACTS = "/logs/artifacts"
"""Harbor collects this folder without being asked."""

_MEBIBYTES = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}


def _absolute(path: str) -> str:
    if not path.startswith("/") or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError("must be an absolute path, without '..'")
    return str(PurePosixPath("/", path.lstrip("/")))


def _apart_from_grader(path: str) -> str:
    for own in map(PurePosixPath, (TESTS, LOGS)):
        if own.is_relative_to(path) or PurePosixPath(path).is_relative_to(own):
            raise ValueError(f"must not overlap the grader's {own}")
    return path


def _mebibytes(size: object) -> object:
    if not isinstance(size, str):
        return size
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])I?B?\s*", size.upper())
    if not found:
        raise ValueError('must be a size such as "2G" or "512M"')
    return math.ceil(float(found[1]) * _MEBIBYTES[found[2]])


def _text(value: object) -> object:
    return str(value) if type(value) is int else value


AbsolutePath = Annotated[str, AfterValidator(_absolute)]
Seconds = Annotated[float, Field(gt=0, le=MAX_TIMEOUT_SECONDS)]
Pause = Annotated[float, Field(ge=0, le=MAX_TIMEOUT_SECONDS)]
Mebibytes = Annotated[int, Field(gt=0, le=1 << 20), BeforeValidator(_mebibytes)]
Text = Annotated[str, BeforeValidator(_text)]


class Artifact(BaseModel, frozen=True):
    source: Annotated[AbsolutePath, AfterValidator(_apart_from_grader)]
    exclude: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str) else value


class HealthCheck(BaseModel, frozen=True):
    command: str
    interval_sec: Pause = 5.0
    timeout_sec: Seconds = 30.0
    start_period_sec: Pause = 0.0
    start_interval_sec: Pause = 5.0
    retries: int = Field(default=3, ge=0)


class Environment(BaseModel, frozen=True):
    docker_image: str = ""
    workdir: AbsolutePath | None = None
    env: dict[str, Text] = Field(default_factory=dict)
    cpus: float | None = Field(default=None, gt=0, le=32)
    memory_mb: Mebibytes | None = None
    storage_mb: Mebibytes | None = None
    memory: Mebibytes | None = None
    storage: Mebibytes | None = None
    build_timeout_sec: Seconds = 600.0
    healthcheck: HealthCheck | None = None
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda x: str(x).lower())] = "linux"

    @model_validator(mode="after")
    def _one_spelling(self) -> "Environment":
        for old in "memory", "storage":
            if len({getattr(self, old), getattr(self, f"{old}_mb")} - {None}) > 1:
                raise ValueError(f"{old} and {old}_mb differ")
        return self

    def resources(self) -> dict[str, int | None]:
        """Return the settings that the task asks for, raised to the least that a VM needs."""
        memory, storage = self.memory_mb or self.memory, self.storage_mb or self.storage
        return {
            "vcpus": math.ceil(self.cpus) if self.cpus else None,
            "memory_mib": memory and max(memory, MIN_MEMORY_MIB),
            "disk_mib": storage and max(storage, MIN_DISK_MIB),
        }


class Agent(BaseModel, frozen=True):
    user: Text = ""
    timeout_sec: Seconds | None = None


class Verifier(BaseModel, frozen=True):
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    timeout_sec: Seconds = 600.0
    env: dict[str, Text] = Field(default_factory=dict)
    user: Text = ""

    @model_validator(mode="after")
    def _one_place(self) -> "Verifier":
        if self.environment and self.environment_mode == "shared":
            raise ValueError('an environment of its own needs environment_mode = "separate"')
        return self

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Solution(BaseModel, frozen=True):
    env: dict[str, Text] = Field(default_factory=dict)


class TaskConfig(BaseModel, frozen=True):
    metadata: dict[str, Any] = Field(default_factory=dict)
    artifacts: list[Artifact] = Field(default_factory=list)
    environment: Environment = Environment()
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()


_IN_AN_ENVIRONMENT = {
    "gpus": "GPUs",
    "gpu_types": "GPUs",
    "tpu": "TPUs",
    "mcp_servers": "MCP servers",
}
UNSUPPORTED_FIELDS = {
    "steps": "tasks of several steps",
    "verifier.collect": "collect commands",
    **{
        f"{table}.{name}": what
        for table in ("environment", "verifier.environment")
        for name, what in _IN_AN_ENVIRONMENT.items()
    },
}
"""Ignoring one of these would give another task than the one that its author wrote."""

COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
