"""`agentenv-gym view`."""

from pathlib import Path
from typing import Annotated

import typer

from agentenv_gym.chat.run_folder import LOST, RUN, TRANSCRIPTS, RunFolder
from agentenv_gym.errors import InvalidArgument, on_the_host
from agentenv_gym.evaluation import page


def view(
    run: Annotated[Path, typer.Argument(help="The folder of a run.")],
    other: Annotated[Path | None, typer.Argument(help="A second run, to show beside it.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The page. Default: RUN/index.html.")
    ] = None,
) -> None:
    """Write one HTML page with a run's scores, transcripts and forks."""
    given = [path for path in (run, other) if path]
    folders = [RunFolder(x.parent if x.name in (RUN, TRANSCRIPTS, LOST) else x) for x in given]
    for folder in folders:
        folder.run()
    out = out or folders[0].path / ("compare.html" if other else "index.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InvalidArgument(f"--out must name an .html file, not {out}")
    partial = out.with_name(f".{out.name}.partial")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", newline="") as file:
                file.writelines(page.render(folders))
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise on_the_host(error) from error
    print(f"Wrote {out}")
