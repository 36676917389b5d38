"""Tasks that are made in Python. They carry their files, so any node can play them."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard, get_args

import tomli_w
from pydantic import BaseModel

from agentenv_gym.errors import InvalidTask, host_errors, suggest
from agentenv_gym.storage.local import scratch
from agentenv_gym.storage.local.cache import Cache, fingerprint
from agentenv_gym.tasks.config import TaskConfig
from agentenv_gym.tasks.format.reading import read_task, with_mcp_servers
from agentenv_gym.tasks.format.spec import TaskSpec

# The files travel in every pickle of the task, and so to every slot of a vector env.
MAX_BYTES = 256 << 20

_MAX_PATH_LENGTH = 1024
_FOLDERS = ("environment", "solution", "steps", "tests")


@dataclass(frozen=True)
class InMemoryFolder:
    """The files of a task's folder, by their paths within it."""

    files: dict[str, bytes] = field(repr=False)
    digest: str

    def __str__(self) -> str:
        return f"<made in Python, {self.digest[:12]}>"

    def check_out(self, cache: Cache) -> Path:
        return write_once(cache, self.digest, self.write_to)

    def write_to(self, folder: Path) -> None:
        # A built image's key covers the modes, so they must not depend on a node's umask.
        for name, data in self.files.items():
            for parent in reversed(PurePosixPath(name).parents[:-1]):
                (folder / parent).mkdir(exist_ok=True)
                (folder / parent).chmod(0o755)
            (folder / name).write_bytes(data)
            (folder / name).chmod(0o755 if data.startswith(b"#!") else 0o644)


def write_once(cache: Cache, digest: str, write: Callable[[Path], None]) -> Path:
    """Have a task's files written into this process's scratch folder, and return where they are."""
    with host_errors(f"write a task to the cache {cache.root}"):
        folder = scratch.own_folder(cache.scratch_root) / f"task-{digest}"
        if not folder.exists():
            with cache.temporary_folder() as partial:
                write(partial)
                try:
                    partial.rename(folder)
                except OSError:
                    # Another thread may have written the same files meanwhile.
                    if not folder.exists():
                        raise
    return folder


def make_task(task_id: object, instruction: object, config: object, files: object) -> TaskSpec:
    """Check the arguments of `Task`, and read them as the folder that they stand for."""
    if not (isinstance(task_id, str) and task_id):
        raise InvalidTask(f"a task's id must be a str that is not empty, not {task_id!r}")
    try:
        if not (isinstance(instruction, str) and instruction.strip()):
            raise InvalidTask(f"the instruction must be a str with some text, not {instruction!r}")
        own = {"task.toml": _as_toml(config), "instruction.md": _as_bytes(instruction)}
        contents = own | _checked_files(files)
        with suppress(LookupError, TypeError):
            # A task of several steps begins with the instruction of the first.
            first = f"steps/{config['steps'][0]['name']}/instruction.md"  # type: ignore[index]
            contents = _checked_files({first: instruction}) | contents
        location = InMemoryFolder(contents, fingerprint(contents))
        task = _read(location)
    except InvalidTask as error:
        raise InvalidTask(f"cannot make the task {task_id!r}: {error}") from None
    # No such folder exists, so the files are checked out wherever the task is played.
    folder = Path(str(location), task_id.lstrip("/"))
    instruction = with_mcp_servers(instruction, task.config)
    return replace(task, id=task_id, instruction=instruction, folder=folder)


def _read(location: InMemoryFolder) -> TaskSpec:
    with host_errors("make a task"), tempfile.TemporaryDirectory() as work:
        folder = Path(work).resolve()
        try:
            location.write_to(folder)
        except (FileExistsError, IsADirectoryError) as error:
            path = Path(error.filename).relative_to(folder)
            raise InvalidTask(f"files has {str(path)!r} as a file and as a folder") from None
        try:
            return read_task(folder, location)
        except InvalidTask as error:
            reason = str(error).replace(f"{folder}/task.toml", "config").replace(f"{folder}/", "")
            raise InvalidTask(reason) from None


def _as_toml(config: Any) -> bytes:
    if not isinstance(config, Mapping):
        raise InvalidTask(f"config must be a dict with the tables of a task.toml, not {config!r}")
    _refuse_typos(config, TaskConfig)
    try:
        return tomli_w.dumps(config).encode()
    except (TypeError, ValueError) as error:
        raise InvalidTask(f"config holds something that TOML cannot: {error}") from None


def _refuse_typos(table: Mapping[Any, Any], model: type[BaseModel], prefix: str = "") -> None:
    """Refuse a key that is nearly one of ours. As in a task.toml, any other is ignored."""
    for name, value in table.items():
        if name not in model.model_fields:
            if hint := suggest(name, model.model_fields, cutoff=0.75):
                raise InvalidTask(f"config has the unknown key '{prefix}{name}'.{hint}")
        elif isinstance(value, Mapping):
            kind = model.model_fields[name].annotation
            for inner in filter(_is_model, (kind, *get_args(kind))):
                _refuse_typos(value, inner, f"{prefix}{name}.")


def _is_model(kind: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _checked_files(files: object) -> dict[str, bytes]:
    if not isinstance(files, Mapping):
        raise InvalidTask(f"files must be a dict from paths to their contents, not {files!r:.100}")
    checked = {}
    for name, data in files.items():
        names = PurePosixPath(name).parts if isinstance(name, str | PurePosixPath) else ()
        if len(names) < 2 or names[0] not in _FOLDERS or ".." in names or "\0" in str(name):
            raise InvalidTask(
                f"files has the path {name!r}, which must lie in environment/, solution/, steps/ "
                "or tests/"
            )
        if len(str(name)) > _MAX_PATH_LENGTH or max(len(os.fsencode(x)) for x in names) > 255:
            raise InvalidTask(f"files has the path {name!r:.100}, which is too long")
        if not isinstance(data, str | bytes):
            raise InvalidTask(f"files[{name!r}] must be a str or bytes, not {type(data).__name__}")
        checked["/".join(names)] = _as_bytes(data)
    if (size := sum(map(len, checked.values()))) > MAX_BYTES:
        raise InvalidTask(
            f"files has {size} bytes, and the limit is {MAX_BYTES}. Put large data in an image."
        )
    return checked


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode(errors="surrogatepass") if isinstance(data, str) else data
