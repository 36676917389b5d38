"""A run's folder: what was run, and the transcripts, which are added as their episodes end."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from agentenv_gym.chat.transcript import FORMAT, Transcript
from agentenv_gym.errors import InvalidArgument, InvalidState, on_the_host

Model = TypeVar("Model", bound=BaseModel)

RUN, TRANSCRIPTS, LOST = "run.json", "transcripts.jsonl", "lost.jsonl"

_NAMED_IN_AN_ERROR = 5


class Run(BaseModel):
    """What a run is of. `chat_rollouts` leaves it blank.

    Attributes:
        tasks: The digest of each task's files, by its id.
        conditions: All else that decides a reward, such as the prompt and the settings.
        store: Where the snapshots of `--keep` are, unless that is the default store.
    """

    format: int = FORMAT
    model: str = ""
    k: int = Field(default=1, ge=1)
    threshold: float = Field(default=1.0, allow_inf_nan=False)
    store: str = ""
    conditions: dict[str, Any] = {}
    tasks: dict[str, str] = {}

    def differences(self, other: Self) -> list[str]:
        """Name what keeps the episodes of two runs from being counted together."""
        own, others = ({"model": x.model} | x.conditions for x in (self, other))
        names = [x for x in sorted(own.keys() & others.keys()) if own[x] != others[x]]
        tasks = sorted({name for name, _ in self.tasks.items() ^ other.tasks.items()})
        return names + [f"the task {name}" for name in tasks]


class RunFolder:
    """The files of one run. Any number of processes may read them while one writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        return (self.path / RUN).exists()

    def run(self) -> Run:
        if not self.exists():
            raise InvalidArgument(f"{self.path} is not a run's folder: it has no {RUN}")
        with _own_files():
            return _parsed((self.path / RUN).read_bytes(), Run, str(self.path / RUN))

    def transcripts(self) -> Iterator[Transcript]:
        """Yield the scored episodes, and then the lost ones."""
        for name in TRANSCRIPTS, LOST:
            if (path := self.path / name).exists():
                yield from read_transcripts(path)

    @contextmanager
    def writing(self, run: Run) -> Iterator[Self]:
        """Begin a run, or carry on with one of the same model, tasks and conditions."""
        with _own_files():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                raise InvalidState(f"another run is writing to {self.path}") from None
        try:
            self._begin(run)
            yield self
        finally:
            lock.release()

    def add(self, *transcripts: Transcript) -> None:
        """Append episodes. Lost ones have a file of their own, so that nobody trains on them."""
        for transcript in transcripts:
            path = self.path / (LOST if transcript.reward is None else TRANSCRIPTS)
            with _own_files(), path.open("ab") as file:
                file.write(f"{transcript.to_json()}\n".encode())

    def _begin(self, run: Run) -> None:
        if not self.exists():
            if any((self.path / name).exists() for name in (TRANSCRIPTS, LOST)):
                raise InvalidArgument(f"{self.path} has transcripts but no {RUN}: name a new one")
        elif differences := self.run().differences(run):
            some = ", ".join(differences[:_NAMED_IN_AN_ERROR])
            raise InvalidArgument(
                f"{self.path} holds a run that differs from this one in {some}"
                f"{', and more' * (len(differences) > _NAMED_IN_AN_ERROR)}. Name another folder."
            )
        with _own_files():
            for name in TRANSCRIPTS, LOST:
                _mend_last_line(self.path / name)
            partial = self.path / f".{RUN}"
            partial.write_text(json.dumps(run.model_dump(), indent=2) + "\n")
            partial.replace(self.path / RUN)


def read_transcripts(path: Path) -> Iterator[Transcript]:
    with _own_files(), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip() and not _is_unfinished(line):
                yield _parsed(line, Transcript, f"{path}, line {number}")


def _parsed(data: bytes, model: type[Model], place: str) -> Model:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{place}: this is not JSON: {error}") from None
    version = fields.get("format") if isinstance(fields, dict) else None
    if version != FORMAT:
        is_newer = isinstance(version, int) and version > FORMAT
        advice = "Upgrade agentenv-gym." if is_newer else "It is not a record of ours."
        raise InvalidArgument(f"{place} has the format {version!r:.20}. {advice}")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InvalidArgument(f"{place}: {where}: {problem['msg']}") from None


def _is_unfinished(line: bytes) -> bool:
    """Tell whether this is a last line that a process is still writing, or was killed in."""
    if line.endswith(b"\n"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def _mend_last_line(path: Path) -> None:
    if not path.exists():
        return
    with path.open("r+b") as file:
        (last,) = deque(file, maxlen=1) or [b"\n"]
        if _is_unfinished(last):
            file.truncate(file.seek(-len(last), os.SEEK_END))
        elif not last.endswith(b"\n"):
            file.write(b"\n")


@contextmanager
def _own_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise on_the_host(error) from error
