"""The one model of settings: keywords, then `AGENTENV_<NAME>` variables, then a TOML file."""

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

import platformdirs
from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from agentenv_gym.errors import InvalidArgument, suggest

MAX_TIMEOUT_SECONDS = 7 * 24 * 3600
PREFIX = "AGENTENV_"

_APPLICATION = "agentenv-gym"
_RESERVED = {
    "allowed_hosts",
    "cache_limit_mib",
    "image_map",
    "memory_budget_mib",
    "network",
    "pause_after",
    "suspend_after",
}


class Settings(BaseSettings):
    """docs/settings.md says what each one means."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, frozen=True)

    backend: Literal["auto", "firecracker", "qemu"] = "auto"
    firecracker: Path | None = None
    vcpus: int = Field(default=1, ge=1, le=32)
    memory_mib: int = Field(default=512, ge=192, le=1 << 20)
    disk_mib: int = Field(default=10240, ge=16, le=1 << 22)
    cache_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path(_APPLICATION))
    store: str = Field(default_factory=lambda: f"{platformdirs.user_data_dir(_APPLICATION)}/store")
    step_timeout: float = Field(default=60.0, gt=0, le=MAX_TIMEOUT_SECONDS)
    max_steps: int = Field(default=50, ge=1)
    max_output_bytes: int = Field(default=32768, ge=16, le=2 << 20)
    submit_action: str | None = "submit"
    checkpoint_every: int | None = Field(default=None, ge=1)
    vms_per_actor: int | None = Field(default=None, ge=1)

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
            if name in _RESERVED:
                raise InvalidArgument(f"setting {name!r}{place} is not supported by this release")
            if name not in cls.model_fields:
                hint = suggest(name, cls.model_fields)
                raise InvalidArgument(f"unknown setting {name!r}{place}.{hint}")
        beneath = {name: value for name, value in from_file.items() if name not in variables}
        try:
            return cls(**(beneath | keywords))
        except ValidationError as error:
            problem = error.errors()[0]
            name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
            place = origin.get(name, "")
            raise InvalidArgument(f"setting {name}={problem['input']!r}{place}: {reason}") from None

    def with_defaults(self, **defaults: object) -> Self:
        """Return a copy that takes these values wherever the user gave none."""
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={k: defaults[k] for k in unset if defaults[k] is not None})

    @property
    def has_shared_store(self) -> bool:
        """Whether other nodes can be counted on to see the store."""
        return self.store.startswith("s3://")

    @field_validator("cache_dir", "firecracker", mode="before")
    @classmethod
    def _absolute(cls, value: object) -> object:
        if isinstance(value, str) and "://" in value:
            raise ValueError("this is not a local path")
        if value == "":
            raise ValueError("the path is empty")
        return Path(value).expanduser().absolute() if isinstance(value, str | Path) else value

    @field_validator("store", mode="before")
    @classmethod
    def _folder_or_bucket(cls, value: object) -> object:
        if isinstance(value, str) and "://" in value:
            if not re.fullmatch(r"s3://[\w.-]+(/[^/]+)*/?", value):
                raise ValueError("must be a folder or s3://bucket/prefix")
            return value.removesuffix("/")
        return str(cls._absolute(value)) if isinstance(value, str | Path) else value

    @field_validator("submit_action")
    @classmethod
    def _blank_means_never(cls, value: str | None) -> str | None:
        # Neither TOML nor a variable can spell None.
        return (value or "").strip() or None


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(f"cannot read the config file {path}: {error}") from None
