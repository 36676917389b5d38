"""`agentenv-gym tasks`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from agentenv_gym.cli.options import AsJson, Config
from agentenv_gym.cli.tables import print_table
from agentenv_gym.env.episode import printable
from agentenv_gym.errors import (
    GuestError,
    HostError,
    InvalidArgument,
    InvalidTask,
    SandboxOSError,
    suggest,
)
from agentenv_gym.images.dockerfile import DOCKERFILE
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import Task, authoring, checking, load_tasks
from agentenv_gym.tasks.templates import Templates

app = typer.Typer(help="List, write, check and import tasks.", no_args_is_help=True)

Sources = Annotated[list[str], typer.Argument(help="Built-in suites, tasks or folders of tasks.")]

_IMPORTERS = {"humaneval": authoring.import_humaneval}
_SHOWN_OUTPUT = 1000


@app.command("list")
def list_tasks(
    tasks: Annotated[list[str] | None, typer.Argument(help="Default: shell-basics.")] = None,
    as_json: AsJson = False,
) -> None:
    """List tasks, without building anything."""
    rows = [
        {
            "id": task.id,
            "category": str(task.metadata.get("category", "")),
            "grading": "separate" if task._config.verifier.is_separate else "shared",
            "image": _image_of(task),
        }
        for task in load_tasks(tasks or "shell-basics")
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(rows)


@app.command()
def new(folder: Path) -> None:
    """Write a small working task, to be edited into yours."""
    authoring.new_task(folder)
    print(f"Wrote {folder}. Edit it, then run: agentenv-gym tasks check {folder}")


@app.command()
def check(
    tasks: Sources,
    jobs: Annotated[int, typer.Option(min=1, help="Tasks at a time.")] = os.cpu_count() or 1,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """See that each solution scores 1, and that an empty episode and the stock cheats score 0."""
    templates, reports = Templates(Settings.load(config)), []
    with ThreadPoolExecutor(jobs) as threads:
        for report in threads.map(lambda task: _check(task, templates), load_tasks(tasks)):
            reports.append(report)
            if not as_json:
                print(f"{'FAIL' if report['failures'] else 'ok':5}{report['id']}", flush=True)
                for failure in report["failures"]:
                    print(printable(f"     {failure}".replace("\n", "\n       ")))
    failed = sum(bool(report["failures"]) for report in reports)
    print(
        json.dumps(reports, indent=2) if as_json else f"{len(reports) - failed} ok, {failed} failed"
    )
    raise typer.Exit(failed > 0)


@app.command("import")
def import_tasks(
    suite: Annotated[str, typer.Argument(help=f"One of: {', '.join(_IMPORTERS)}.")],
    folder: Annotated[Path | None, typer.Argument(help="Default: ./SUITE.")] = None,
) -> None:
    """Turn a public data set into task folders."""
    if suite not in _IMPORTERS:
        known = ", ".join(_IMPORTERS)
        raise InvalidArgument(f"cannot import {suite!r}, only {known}.{suggest(suite, _IMPORTERS)}")
    folder = folder or Path(suite)
    print(f"Wrote {_IMPORTERS[suite](folder)} tasks to {folder}.")


def _check(task: Task, templates: Templates) -> dict[str, Any]:
    rewards, failures = {}, []
    try:
        for trial in checking.trials(task, templates):
            grade = trial.grade
            rewards[trial.name] = grade.reward
            if not trial.has_passed:
                said = f"{grade.error}\n{grade.output[-_SHOWN_OUTPUT:]}".strip()
                failures.append(
                    f"{trial.name} scored {grade.reward:g}, not {trial.wanted:g}: {said}"
                )
    except (GuestError, HostError, InvalidTask, SandboxOSError) as error:
        failures.append(str(error))
    return {"id": task.id, "rewards": rewards, "failures": failures}


def _image_of(task: Task) -> str:
    has_dockerfile = (task._folder / "environment" / DOCKERFILE).exists()
    return task._config.environment.docker_image or (DOCKERFILE if has_dockerfile else "default")
