"""One task, read from its folder."""

import codecs
import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from agentenv_gym.errors import InvalidTask
from agentenv_gym.images.dockerfile import DOCKERFILE
from agentenv_gym.sandbox.files import Entry, host_tree
from agentenv_gym.tasks.config import COMPOSE_FILES, UNSUPPORTED_FIELDS, TaskConfig


@dataclass(frozen=True)
class Task:
    """A task.

    Attributes:
        id: The name of its folder.
        instruction: What the policy is told, as the first observation.
        metadata: The `[metadata]` table of its task.toml.
    """

    id: str
    instruction: str = field(repr=False)
    metadata: Mapping[str, Any] = field(repr=False, compare=False)
    _folder: Path = field(repr=False)
    _config: TaskConfig = field(repr=False, compare=False)

    @classmethod
    def _load(cls, folder: Path) -> Self:
        config = _read_config(folder / "task.toml")
        for path in (folder / x / name for x in ("environment", "tests") for name in COMPOSE_FILES):
            if path.exists():
                raise InvalidTask(f"{path}: Docker Compose is not supported")
        instruction = _read_text(folder / "instruction.md").strip()
        if not instruction:
            raise InvalidTask(f"{folder / 'instruction.md'} is empty")
        return cls(folder.name, instruction, config.metadata, folder.resolve(), config)

    @property
    def _toml(self) -> Path:
        return self._folder / "task.toml"

    def _has_own_grader(self) -> bool:
        """Tell whether the grader's VM has another template than the policy's."""
        verifier, dockerfile = self._config.verifier, self._folder / "tests" / DOCKERFILE
        return verifier.is_separate and bool(verifier.environment or dockerfile.exists())

    def _solution(self) -> str:
        return _read_text(self._folder / "solution" / "solve.sh")

    def _files(self, name: str) -> list[Entry]:
        """Return one of the task's folders, with Windows line ends taken out of its scripts."""
        try:
            entries = host_tree(self._folder / name)
            # In a task that was saved on Linux, the policy may be meant to find and mend them.
            is_deliberate = name == "environment" and b"\r\n" not in self._toml.read_bytes()
        except OSError as error:
            raise InvalidTask(f"cannot read task {self.id!r}: {error}") from error
        return [x if is_deliberate and x.path != "setup.sh" else _for_unix(x) for x in entries]


def _for_unix(entry: Entry) -> Entry:
    text = (entry.data or b"").removeprefix(codecs.BOM_UTF8)
    is_script = text and (entry.path.endswith(".sh") or text.startswith(b"#!"))
    return replace(entry, data=text.replace(b"\r\n", b"\n")) if is_script else entry


def _read_config(path: Path) -> TaskConfig:
    try:
        table = tomllib.loads(_read_text(path))
        config = TaskConfig.model_validate(table)
    except tomllib.TOMLDecodeError as error:
        raise InvalidTask(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        name, reason = ".".join(map(str, problem["loc"])), problem["msg"]
        reason = reason.removeprefix("Value error, ")
        given = "" if isinstance(problem["input"], dict) else f" = {problem['input']!r}"
        raise InvalidTask(f"{path}: {name}{given}: {reason}") from None
    for name, what in UNSUPPORTED_FIELDS.items():
        if functools.reduce(_member, name.split("."), table):
            raise InvalidTask(f"{path}: {name}: {what} are not supported")
    for environment in filter(None, (config.environment, config.verifier.environment)):
        if environment.os != "linux":
            raise InvalidTask(f"{path}: environment.os: Windows is not supported")
    return config


def _member(table: Any, key: str) -> Any:
    return table.get(key) if isinstance(table, dict) else None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise InvalidTask(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidTask(
            f"{path} is not UTF-8 (at byte {error.start}): save it as UTF-8"
        ) from None
