"""Reading the rows of SWE-bench and of data sets in its format."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from agentenv_gym.errors import InvalidArgument

_PARQUET_MAGIC = b"PAR1"


class BadRow(ValueError):
    """A row cannot be made a task. The others still can."""


def _as_list(value: object) -> object:
    """Read a list that was saved as text, whether by `json.dumps` or by `str`."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        try:
            return ast.literal_eval(value)
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise ValueError("must be a list of tests") from None


def _with_final_newline(patch: str) -> str:
    return patch if patch.endswith("\n") else f"{patch}\n"


_Tests = Annotated[list[str], BeforeValidator(_as_list)]
_Patch = Annotated[str, AfterValidator(_with_final_newline)]


class InstallConfig(BaseModel, frozen=True):
    """How a row says that its own tests are run, as SWE-rebench's do."""

    test_cmd: str = ""
    log_parser: str = ""


class Row(BaseModel, frozen=True):
    """One instance. A row without `test_patch` is SWE-smith's, whose `patch` plants the bug."""

    instance_id: str = Field(pattern=r"^\w[\w.+@-]{0,199}$")
    repo: str
    problem_statement: str
    patch: _Patch
    fail_to_pass: _Tests = Field(min_length=1)
    pass_to_pass: _Tests
    test_patch: _Patch = ""
    base_commit: str = Field(default="", pattern=r"^[0-9a-fA-F]{7,64}$")
    version: str | float = ""
    image: str = Field(default="", validation_alias=AliasChoices("image", "docker_image"))
    image_name: str = ""
    eval_script: str = ""
    log_parser: str = ""
    install_config: InstallConfig = InstallConfig()

    @property
    def plants_the_bug(self) -> bool:
        return not self.test_patch

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        is_smiths = self.image_name and (self.repo.startswith("swesmith/") or not self.base_commit)
        for name in () if is_smiths and not self.test_patch else ("test_patch", "base_commit"):
            if not getattr(self, name):
                raise ValueError(f"{name} is missing")
        return self


def read(path: Path) -> Iterator[tuple[str, Row | BadRow]]:
    """Yield each row, or what is wrong with it, under its id or else its number."""
    for number, record in enumerate(_records(path), 1):
        if not isinstance(record, dict):
            yield f"row {number}", BadRow(f"it is not a JSON object: {record!r:.100}")
            continue
        fields = {str(x).strip().lower(): value for x, value in record.items() if _is_given(value)}
        name = str(fields.get("instance_id") or f"row {number}")
        try:
            yield name, Row.model_validate(fields)
        except ValidationError as error:
            yield name, BadRow("; ".join(map(_describe, error.errors())))


def _records(path: Path) -> Iterator[object]:
    try:
        with path.open("rb") as file:
            head = file.read(64)
        if head.startswith(_PARQUET_MAGIC):
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(100):
                yield from batch.to_pylist()
            return
        with path.open(encoding="utf-8-sig") as text:
            if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
                yield from json.load(text)
            else:
                yield from (_parsed(line) for line in text if line.strip())
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot read {path} as JSON Lines or Parquet: {error}") from error


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return line


def _is_given(value: object) -> bool:
    """Tell a value from an empty cell, which a table has wherever another row has the field."""
    return value is not None and not (isinstance(value, str) and not value.strip())


def _describe(problem: Any) -> str:
    name = ".".join(map(str, problem["loc"]))
    name = name.upper() if name.endswith("_to_pass") else name
    if problem["type"] == "missing":
        return f"{name} is missing"
    return f"{name}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
