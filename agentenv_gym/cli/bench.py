"""`agentenv-gym bench`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from agentenv_gym.bench import capacity, chaos, episodes, latency, plot
from agentenv_gym.bench.session import FULL, QUICK, Session
from agentenv_gym.bench.subjects import BASELINE
from agentenv_gym.cli.options import AsJson, Config, reserving_stdout
from agentenv_gym.cli.tables import print_table
from agentenv_gym.errors import InvalidArgument, suggest
from agentenv_gym.host import progress
from agentenv_gym.settings import Settings

_PARTS = {
    "episodes": episodes.episodes,
    "restores": latency.restores,
    "back-to-back": latency.back_to_back,
    "steps": latency.steps,
    "snapshots": latency.snapshots,
    "heavy-work": latency.heavy_work,
    "clones": capacity.clones,
    "throughput": capacity.throughput,
    "start-up": latency.start_up,
}
_CHAOS = "chaos"


def bench(
    parts: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(_PARTS)}. The default is all. Or {_CHAOS}, alone."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few VMs, and few samples.")] = False,
    peers: Annotated[bool, typer.Option(help="Compare with podman and SWE-ReX.")] = True,
    podman_files: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A tar archive of podman's root files."),
    ] = None,
    picture: Annotated[Path | None, typer.Option("--plot", help="Draw to this file too.")] = None,
    as_json: AsJson = False,
    config: Config = None,
    baseline: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="The Python of another installation, to compare with."
        ),
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="For chaos: how long it runs.")] = 60,
    seed: Annotated[int, typer.Option(help="For chaos: picks its faults and episodes.")] = 0,
    outage: Annotated[
        float | None,
        typer.Option(min=1, help="For chaos: only stop the store and registry, for these seconds."),
    ] = None,
) -> None:
    """Measure this host, beside the bare VMM, podman and SWE-ReX. Leave it idle meanwhile."""
    if parts == [_CHAOS]:
        report = chaos.run_isolated(chaos.Plan(minutes, seed, outage), Settings.load(config).node)
        _print_chaos(report, as_json)
        raise typer.Exit(bool(report["problems"]))
    if _CHAOS in (parts or ()):
        raise InvalidArgument("chaos would spoil the other parts' figures: run it alone")
    for name in set(parts or ()) - _PARTS.keys():
        raise InvalidArgument(f"unknown part {name!r}.{suggest(name, [*_PARTS, _CHAOS])}")
    if picture:
        plot.check(picture)
    with reserving_stdout(as_json), ExitStack() as resources:
        session = Session(QUICK if quick else FULL, config, resources)
        if baseline:
            session.pythons[BASELINE] = baseline.absolute()
        if peers:
            session.add_peers(podman_files)
        for name in parts or _PARTS:
            with progress.working(f"Measuring {name}"):
                _PARTS[name](session)
    report = {
        "host": session.host(),
        "absent": session.absent,
        "figures": session.figures.summary(),
        "targets": session.figures.verdicts(),
    }
    if as_json:
        print(json.dumps(report, indent=2, ensure_ascii=False))
    else:
        _print_tables(report)
    if picture:
        plot.draw(report, picture)


def _print_tables(report: dict[str, Any]) -> None:
    print_table([{"host": name, "": value} for name, value in report["host"].items()])
    for name, reason in report["absent"].items():
        print(f"{name} was left out: {reason}")
    subjects = dict.fromkeys(name for each in report["figures"].values() for name in each)
    print()
    print_table(
        [
            {"p50, and p99 of a time": measure}
            | {name: _cell(measure, each[name]) if name in each else "" for name in subjects}
            for measure, each in report["figures"].items()
        ]
    )
    print()
    print_table(report["targets"], "No target has both of its sides in this run.")


def _print_chaos(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print_table([{"fault": name, "count": count} for name, count in report["faults"].items()])
    print()
    heading = f"in {report['minutes']} minutes"
    print_table([{heading: name, "count": count} for name, count in report["counts"].items()])
    print()
    trends = [{"held": name} | trend for name, trend in report["trends"].items()]
    print_table(trends, "The run was too short to tell whether what it holds grows.")
    print()
    print_table([{"problem": each} for each in report["problems"]], "There was no problem.")


def _cell(measure: str, figures: dict[str, float]) -> str:
    shown = ("p50", "p99") if measure.endswith("(ms)") else ("p50",)
    return " / ".join(f"{figures[x]:,.{_decimals(figures[x])}f}" for x in shown)


def _decimals(value: float) -> int:
    return 0 if value >= 100 else 1 if value >= 10 else 2
