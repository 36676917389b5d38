"""Finding tasks: built-in suites, task folders, and folders of task folders."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentenv_gym.errors import InvalidTask, suggest
from agentenv_gym.tasks.task import Task

TaskSource = str | os.PathLike[str] | Task

# A wheel carries envs/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parent.parent
_BUILT_IN = _PACKAGE / "envs" if (_PACKAGE / "envs").exists() else _PACKAGE.parent / "envs"


def load_tasks(tasks: TaskSource | Iterable[TaskSource]) -> list[Task]:
    """Return tasks sorted by id. Nothing is built or started.

    Args:
        tasks: A built-in suite's name, a task folder, a folder of task folders, a `Task`, or a
            list of these. A built-in name wins over a folder: write `./name` for the folder.
    """
    is_many = isinstance(tasks, Iterable) and not isinstance(tasks, str | bytes)
    found: dict[str, Task] = {}
    for source in tasks if is_many else [tasks]:  # type: ignore[union-attr]
        for task in _expand(source):
            if task.id in found:
                places = f"{found[task.id]._folder} and {task._folder}"
                raise InvalidTask(f"two tasks have the id {task.id!r}: {places}")
            found[task.id] = task
    if not found:
        raise InvalidTask("tasks is empty")
    return [found[name] for name in sorted(found)]


def _expand(source: object) -> Iterator[Task]:
    if isinstance(source, Task):
        yield source
        return
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InvalidTask(f"tasks must be a suite's name, a folder or a list, not {source!r}")
    suites = sorted(path.name for path in _BUILT_IN.iterdir() if path.is_dir())
    folder = Path(os.path.abspath(os.path.expanduser(source)))
    if source in suites:
        folder = _BUILT_IN / source
    if not folder.is_dir():
        raise InvalidTask(
            f"{str(source)!r} is neither a folder nor a built-in suite ({', '.join(suites)})."
            + suggest(source, suites)
        )
    members = [folder] if _is_task(folder) else sorted(filter(_is_task, folder.iterdir()))
    if not members:
        raise InvalidTask(f"{folder} has no task.toml, and no folder with one")
    yield from map(Task._load, members)


def _is_task(folder: Path) -> bool:
    """Either file makes a task, so that one which lacks the other is reported, not skipped."""
    return any((folder / name).exists() for name in ("task.toml", "instruction.md"))
