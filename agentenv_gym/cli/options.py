"""Options that several commands take."""

import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path | None, typer.Option("--config", help="A TOML file of settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Include = Annotated[list[str] | None, typer.Option(help="Only tasks that match this glob.")]
Exclude = Annotated[list[str] | None, typer.Option(help="No tasks that match this glob.")]

SOURCES = "Built-in suites, folders, globs, git URLs or reports."
TaskSources = Annotated[list[str], typer.Argument(help=SOURCES)]


def reserving_stdout(as_json: bool) -> AbstractContextManager[object]:
    """Keep stdout for the JSON that will follow the block. Ray prints its warnings there."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()
