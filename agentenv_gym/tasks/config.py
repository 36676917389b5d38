"""The part of Harbor's task.toml that we act on. Fields that change nothing here are ignored."""

import math
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from agentenv_gym.settings import MAX_TIMEOUT_SECONDS

TESTS = "/tests"
LOGS = "/logs/verifier"


def _absolute(path: str) -> str:
    if not path.startswith("/") or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError("must be an absolute path, without '..'")
    return str(PurePosixPath("/", path.lstrip("/")))


def _apart_from_grader(path: str) -> str:
    for own in map(PurePosixPath, (TESTS, LOGS)):
        if own.is_relative_to(path) or PurePosixPath(path).is_relative_to(own):
            raise ValueError(f"must not overlap the grader's {own}")
    return path


def _source(artifact: object) -> object:
    return artifact.get("source") if isinstance(artifact, dict) else artifact


AbsolutePath = Annotated[str, AfterValidator(_absolute)]
Artifact = Annotated[AbsolutePath, AfterValidator(_apart_from_grader), BeforeValidator(_source)]
Seconds = Annotated[float, Field(gt=0, le=MAX_TIMEOUT_SECONDS)]


class Environment(BaseModel, frozen=True):
    workdir: AbsolutePath = "/app"
    env: dict[str, str] = Field(default_factory=dict)
    cpus: Annotated[float, Field(gt=0, le=32), AfterValidator(math.ceil)] | None = None
    memory_mb: int | None = Field(default=None, ge=192)
    storage_mb: int | None = Field(default=None, ge=16)
    build_timeout_sec: Seconds = 600.0


class Verifier(BaseModel, frozen=True):
    environment_mode: Literal["shared", "separate"] = "shared"
    timeout_sec: Seconds = 600.0
    env: dict[str, str] = Field(default_factory=dict)


class TaskConfig(BaseModel, frozen=True):
    metadata: dict[str, Any] = Field(default_factory=dict)
    artifacts: list[Artifact] = Field(default_factory=list)
    environment: Environment = Environment()
    verifier: Verifier = Verifier()


UNSUPPORTED_FIELDS = (
    "steps",
    "agent.user",
    "environment.docker_image",
    "environment.gpus",
    "environment.healthcheck",
    "environment.mcp_servers",
    "environment.tpu",
    "verifier.collect",
    "verifier.environment",
    "verifier.user",
)
"""Ignoring one of these would give another task than the one that its author wrote."""

UNSUPPORTED_FILES = ("environment/Dockerfile", "environment/docker-compose.yaml")
