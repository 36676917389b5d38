"""`agentenv-gym tasks`."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from agentenv_gym.builds.compose.project import COMPOSE_FILE
from agentenv_gym.builds.source import DOCKERFILE
from agentenv_gym.cli.building import build_suite
from agentenv_gym.cli.checks import check_suite
from agentenv_gym.cli.importing import report_import
from agentenv_gym.cli.options import SOURCES, AsJson, Config, Exclude, Include, TaskSources
from agentenv_gym.cli.tables import print_table
from agentenv_gym.errors import InvalidArgument, InvalidTask, suggest
from agentenv_gym.host import cpu
from agentenv_gym.host.text import printable
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import Task, authoring, screening
from agentenv_gym.tasks.suites import Suite
from agentenv_gym.tasks.swe import importing
from agentenv_gym.tasks.task import spec_of

app = typer.Typer(help="List, write, build, check and import tasks.", no_args_is_help=True)

_IMPORTABLE = ("humaneval", "swe")


@app.command("list")
def list_tasks(
    tasks: Annotated[
        list[str] | None, typer.Argument(help=f"{SOURCES} Default: shell-basics.")
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List tasks, and say why any are refused, without building anything."""
    settings = Settings.load(config)
    suite = Suite.read(tasks or "shell-basics", include or None, exclude, settings)
    rows = [_describe(task) for task in suite.tasks.values()]
    needs = {x.id: need for x in suite.tasks.values() if (need := _need_of(x, settings))}
    if as_json:
        blank = dict.fromkeys(("id", "category", "grading", "image", "refused", "needs"), "")
        rows = [blank | row | {"needs": needs.get(row["id"], "")} for row in rows]
        rows += [blank | {"id": name, "refused": why} for name, why in suite.refusals.items()]
        print(json.dumps(sorted(rows, key=lambda row: row["id"]), indent=2))
        return
    print_table([{name: printable(text) for name, text in row.items()} for row in rows])
    for title, reasons in ("Refused", suite.refusals), ("Refused under these settings", needs):
        if reasons:
            print(f"\n{title}: {len(reasons)} of {len(suite.sources)} tasks")
            print(printable("\n".join(f"  {name}: {why}" for name, why in reasons.items())))


@app.command()
def new(folder: Path) -> None:
    """Write a small working task, to be edited into yours."""
    authoring.new_task(folder)
    print(f"Wrote {folder}. Edit it, then run: agentenv-gym tasks check {folder}")


@app.command()
def build(
    tasks: TaskSources,
    include: Include = None,
    exclude: Exclude = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Tasks at a time. Default: one for each CPU.")
    ] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Build images and templates ahead of training, on the Ray cluster if there is one."""
    settings = Settings.load(config)
    check = partial(screening.check, settings=settings, uses_tests=False)
    suite = Suite.read(tasks, include or None, exclude, settings, check)
    raise typer.Exit(not build_suite(suite, settings, jobs, as_json))


@app.command()
def check(
    tasks: TaskSources,
    report: Annotated[
        Path | None, typer.Option(help="A JSON file to write as it goes, and to resume from.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Gradings of each episode.")] = 3,
    audit: Annotated[
        bool, typer.Option(help="Also try cheats under both kinds of grading, and seek the answer.")
    ] = True,
    include: Include = None,
    exclude: Exclude = None,
    jobs: Annotated[int, typer.Option(min=1, help="Tasks at a time.")] = cpu.count(),
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """See that each solution scores 1, and that an empty episode and the stock cheats score 0."""
    settings = Settings.load(config)
    suite = Suite.read(
        tasks, include or None, exclude, settings, lambda task: screening.check(task, settings)
    )
    has_passed = check_suite(suite, settings, report, repeats, jobs, as_json, audit)
    raise typer.Exit(not has_passed)


@app.command("import")
def import_tasks(
    suite: Annotated[str, typer.Argument(help=f"One of: {', '.join(_IMPORTABLE)}.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE] [FOLDER]",
            help="For swe, the rows as JSON Lines or Parquet. Then the folder, by default ./SUITE.",
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option(help="For swe, try each row's patches in its image.")
    ] = True,
    jobs: Annotated[int, typer.Option(min=1, help="Rows at a time.")] = cpu.count(),
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Turn a public data set into task folders."""
    if suite not in _IMPORTABLE:
        known = ", ".join(_IMPORTABLE)
        raise InvalidArgument(
            f"cannot import {suite!r}, only {known}.{suggest(suite, _IMPORTABLE)}"
        )
    files, given = int(suite == "swe"), paths or []
    if not files <= len(given) <= files + 1:
        raise InvalidArgument(f"give: agentenv-gym tasks import {suite}{' FILE' * files} [FOLDER]")
    folder = given[files] if given[files:] else Path(suite)
    if suite == "swe":
        outcomes = importing.import_rows(
            given[0], folder, Settings.load(config), verifies=verify, jobs=jobs
        )
        raise typer.Exit(not report_import(outcomes, folder, as_json))
    count = authoring.import_humaneval(folder)
    print(json.dumps({"imported": count}) if as_json else f"Wrote {count} tasks to {folder}.")


def _describe(task: Task) -> dict[str, str]:
    spec = spec_of(task)
    files = (x for x in (DOCKERFILE, COMPOSE_FILE) if (spec.folder / "environment" / x).exists())
    is_separate = all(step.config.verifier.is_separate for step in spec.each_step())
    return {
        "id": task.id,
        "category": str(task.metadata.get("category", "")),
        "grading": "separate" if is_separate else "shared",
        "image": spec.config.environment.docker_image or next(files, "default"),
    }


def _need_of(task: Task, settings: Settings) -> str:
    """Say what an env with these settings would refuse the task for, if anything."""
    try:
        screening.check(spec_of(task), settings)
    except InvalidTask as error:
        return str(error)
    return ""
