"""The report of `tasks check`: a JSON list with a row for each task."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from agentenv_gym.errors import InvalidArgument

Verdict = Literal["ok", "cheatable", "flaky", "wrong", "unsolved", "broken", "refused", "error"]

USABLE = ("ok", "cheatable")
"""The verdicts of tasks whose solution always scored 1, and whose empty episode always scored 0."""


class Audit(BaseModel, frozen=True):
    """The stock cheats that pay under each kind of grading, and where the answer can be read."""

    plain: list[str]
    guarded: list[str] | None
    """None if the task cannot be guarded."""
    leaks: list[str]


class Row(BaseModel, frozen=True):
    """The result of checking one task. docs/suites.md says what each field and verdict means."""

    format: Literal[1] = 1
    id: str
    verdict: Verdict
    rewards: dict[str, float] = Field(default_factory=dict)
    all_rewards: dict[str, list[float]] = Field(default_factory=dict)
    failures: list[str] = Field(default_factory=list)
    source: str
    task_digest: str = ""
    settings_digest: str = ""
    audit: Audit | None = None


_ROWS = TypeAdapter(list[Row])


def text(rows: Iterable[Row]) -> str:
    return _ROWS.dump_json(sorted(rows, key=lambda row: row.id), indent=2).decode()


def read(path: Path) -> list[Row]:
    try:
        return _ROWS.validate_json(path.read_text("utf-8-sig"))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = f"{where}: {problem['msg']}".removeprefix(": ")
        if where.endswith("format"):
            reason = "its format is newer than this release. Upgrade agentenv-gym."
    except (OSError, ValueError) as error:
        reason = str(error)
    raise InvalidArgument(f"cannot read {path} as a report of `tasks check`: {reason}")


def write(path: Path, rows: Iterable[Row]) -> None:
    """Replace the file in one step, so that a killed check leaves a whole report."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text(rows) + "\n", "utf-8")
        partial.replace(path)
    except OSError as error:
        raise InvalidArgument(f"cannot write the report {path}: {error.strerror}") from error
