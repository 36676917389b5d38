"""The settings, in four groups. They come from keywords, `AGENTENV_<NAME>` or a TOML file."""

import ipaddress
import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

import platformdirs
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from agentenv_gym.errors import InvalidArgument, suggest

MAX_TIMEOUT_SECONDS = 7 * 24 * 3600
MIN_MEMORY_MIB, MAX_MEMORY_MIB = 192, 1 << 20
MIN_DISK_MIB, MAX_DISK_MIB = 16, 1 << 22
MAX_VCPUS = 32
MIN_OUTPUT_BYTES, MAX_OUTPUT_BYTES = 16, 2 << 20
MAX_OUTAGE_SECONDS = 3600
PREFIX = "AGENTENV_"

_APPLICATION = "agentenv-gym"
_HOST_NAME = re.compile(r"(\*\.)?((?!-)[a-z0-9_-]{1,63}\.)*(?![0-9]+$)[a-z0-9-]{1,63}")


def _listed(value: object) -> object:
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith("[") else value.replace(",", " ").split()


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _absolute(value: object) -> object:
    if isinstance(value, str) and "://" in value:
        raise ValueError("this is not a local path")
    if value == "":
        raise ValueError("the path is empty")
    return Path(value).expanduser().absolute() if isinstance(value, str | Path) else value


_BLANK_IS_NONE = BeforeValidator(lambda value: None if value == "" else value)

Network = Literal["none", "public", "allowlist", "task"]
Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_listed)]
Table = Annotated[dict[str, str], NoDecode, BeforeValidator(_from_json)]
BudgetMib = Annotated[int, Field(ge=MIN_MEMORY_MIB)]
LocalPath = Annotated[Path, BeforeValidator(_absolute)]


class Extensible(BaseModel):
    """A model that may gain fields: one that an earlier release pickled gets their defaults."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        for name, field in type(self).model_fields.items():
            if name not in state["__dict__"]:
                state["__dict__"][name] = field.get_default(call_default_factory=True)
        super().__setstate__(state)


class _Group(Extensible):
    """Some of the settings. It remembers which of them the user gave."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def taken_from(cls, settings: BaseModel) -> Self:
        """Return this group's part of a larger model."""
        values = {name: getattr(settings, name) for name in cls.model_fields}
        return cast(Self, cls.model_construct(settings.model_fields_set & values.keys(), **values))

    def given(self) -> dict[str, Any]:
        """Return the values that did not come from a default."""
        return self.model_dump(exclude_unset=True)

    def with_defaults(self, **defaults: object) -> Self:
        """Return a copy that takes these values wherever the user gave none."""
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={k: defaults[k] for k in unset if defaults[k] is not None})


class NodeSettings(_Group):
    """How one machine runs VMs, and where it keeps their files. Its paths are local to it."""

    backend: Literal["auto", "firecracker", "qemu"] = "auto"
    firecracker: LocalPath | None = None
    cache_dir: LocalPath = Field(default_factory=lambda: platformdirs.user_cache_path(_APPLICATION))
    cache_limit_mib: int = Field(default=20480, ge=16)
    store: str = Field(default_factory=lambda: f"{platformdirs.user_data_dir(_APPLICATION)}/store")
    image_map: Table = Field(default_factory=dict)
    memory_budget_mib: Annotated[BudgetMib | None, _BLANK_IS_NONE] = None
    outage_timeout: float = Field(default=300.0, ge=0, le=MAX_OUTAGE_SECONDS)
    vms_per_actor: int | None = Field(default=None, ge=1)
    placement: Literal["local", "cluster"] = "local"

    @property
    def has_shared_store(self) -> bool:
        """Whether other nodes can be counted on to see the store."""
        return self.store.startswith("s3://")

    @field_validator("store", mode="before")
    @classmethod
    def _folder_or_bucket(cls, value: object) -> object:
        if isinstance(value, str) and "://" in value:
            if not re.fullmatch(r"s3://[\w.-]+(/[^/]+)*/?", value):
                raise ValueError("must be a folder or s3://bucket/prefix")
            return value.removesuffix("/")
        return str(_absolute(value)) if isinstance(value, str | Path) else value


class VmSettings(_Group):
    """What one VM is like: its size, container, network, limits on a command, and idle timers."""

    vcpus: int = Field(default=1, ge=1, le=MAX_VCPUS)
    memory_mib: int = Field(default=512, ge=MIN_MEMORY_MIB, le=MAX_MEMORY_MIB)
    disk_mib: int = Field(default=10240, ge=MIN_DISK_MIB, le=MAX_DISK_MIB)
    shm_mib: int | None = Field(default=None, ge=1, le=MAX_MEMORY_MIB)
    entrypoint: Literal["init", "service"] | None = None
    bashrc: bool = True
    privileged: bool | None = None
    guest_variables: Table = Field(default_factory=dict)
    ca_file: LocalPath | None = None
    network: Network = "none"
    grader_network: Network | None = None
    allowed_hosts: Names = ()
    step_timeout: float = Field(default=60.0, gt=0, le=MAX_TIMEOUT_SECONDS)
    max_output_bytes: int = Field(default=32768, ge=MIN_OUTPUT_BYTES, le=MAX_OUTPUT_BYTES)
    plain_output: bool = False
    pause_after: Annotated[PositiveFloat | None, _BLANK_IS_NONE] = 2.0
    suspend_after: Annotated[PositiveFloat | None, _BLANK_IS_NONE] = 300.0

    @property
    def is_online(self) -> bool:
        return self._reaches_anything(self.network)

    @property
    def has_network_device(self) -> bool:
        """Whether the VM is online, or its fork for grading will be, which needs the device too."""
        return self.is_online or self._reaches_anything(self.grader_network or "none")

    def _reaches_anything(self, network: Network) -> bool:
        # Here "task" means a task's own allow-list, which may be empty.
        return network != "none" and (network != "task" or bool(self.allowed_hosts))

    @field_validator("allowed_hosts")
    @classmethod
    def _names_or_ranges(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_name_or_range, entries))

    @field_validator("guest_variables")
    @classmethod
    def _fit_for_a_process(cls, variables: dict[str, str]) -> dict[str, str]:
        return checked_variables(variables)


class EpisodeSettings(_Group):
    """How episodes are played, ended and graded."""

    max_steps: int = Field(default=50, ge=1)
    submit_action: str | None = "submit"
    grading: Literal["plain", "guarded"] = "plain"
    reward_key: Annotated[str | None, _BLANK_IS_NONE] = None
    private_tests: bool | None = None
    host_variables: Names = ()
    max_artifact_mib: int = Field(default=4096, ge=1)
    max_artifact_entries: int = Field(default=200_000, ge=1)
    checkpoint_every: int | None = Field(default=None, ge=1)
    standby: bool = True

    @field_validator("submit_action")
    @classmethod
    def _blank_means_never(cls, value: str | None) -> str | None:
        # Neither TOML nor a variable can spell None.
        return (value or "").strip() or None


class BuildSettings(_Group):
    """How Dockerfiles are built."""

    builder: Literal["vm", "host"] = "vm"
    build_network: Literal["none", "public", "allowlist"] | None = None
    build_args: Table = Field(default_factory=dict)
    build_timeout: float | None = Field(default=None, gt=0, le=MAX_TIMEOUT_SECONDS)
    build_memory_mib: int = Field(default=2048, ge=512, le=MAX_MEMORY_MIB)
    build_disk_mib: int = Field(default=51200, ge=256, le=MAX_DISK_MIB)

    @field_validator("build_args")
    @classmethod
    def _fit_for_a_command(cls, arguments: dict[str, str]) -> dict[str, str]:
        return checked_variables(arguments)


class Settings(BaseSettings, NodeSettings, VmSettings, EpisodeSettings, BuildSettings):
    """All the settings, under the flat names that users give. docs/settings.md explains each.

    Code below the level of tasks and builds is handed only its own group, such as `node` or `vm`.
    """

    model_config = SettingsConfigDict(env_prefix=PREFIX, frozen=True)

    @classmethod
    def load(cls, config: str | os.PathLike[str] | None = None, **keywords: Any) -> Self:
        """Gather and check the settings. Every mistake raises `InvalidArgument`."""
        variables = [
            name.removeprefix(PREFIX).lower() for name in os.environ if name.startswith(PREFIX)
        ]
        from_file = {} if config is None else _read_toml(config)
        places: dict[str, Iterable[str]] = {
            f" (in {config})": from_file,
            f" (from an {PREFIX} variable)": variables,
            "": keywords,
        }
        origin = {name: place for place, names in places.items() for name in names}
        for name, place in origin.items():
            if name not in cls.model_fields:
                hint = suggest(name, cls.model_fields)
                raise InvalidArgument(f"unknown setting {name!r}{place}.{hint}")
        beneath = {name: value for name, value in from_file.items() if name not in variables}
        try:
            loaded = cls(**(beneath | keywords))
        except ValidationError as error:
            problem = error.errors()[0]
            name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            place = origin.get(name, "")
            raise InvalidArgument(f"setting {name}={problem['input']!r}{place}: {reason}") from None
        return loaded._with_allow_list()

    @property
    def node(self) -> NodeSettings:
        return NodeSettings.taken_from(self)

    @property
    def vm(self) -> VmSettings:
        return VmSettings.taken_from(self)

    @property
    def episode(self) -> EpisodeSettings:
        return EpisodeSettings.taken_from(self)

    def _with_allow_list(self) -> Self:
        """Take `allowed_hosts` alone as asking for an allow-list, and refuse one that is unused."""
        is_used = "allowlist" in (self.network, self.grader_network, self.build_network)
        if is_used and not self.allowed_hosts:
            raise InvalidArgument("the network 'allowlist' needs the setting allowed_hosts")
        if is_used or not self.allowed_hosts:
            return self
        if "network" in self.model_fields_set:
            raise InvalidArgument(
                f"allowed_hosts would have no effect with network={self.network!r}: "
                "set network='allowlist', or leave allowed_hosts out"
            )
        return self.with_defaults(network="allowlist")


def _name_or_range(entry: str) -> str:
    name = entry.strip().lower().removesuffix(".")
    if _HOST_NAME.fullmatch(name):
        return name
    try:
        return str(ipaddress.IPv4Network(name, strict=False))
    except ValueError:
        raise ValueError(f"{entry!r} is not a host name, *.domain, IPv4 address or CIDR") from None


def checked_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} is empty, has '=' in its name, or holds a NUL character")
    return variables


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot read the config file {path}: {error}") from None
