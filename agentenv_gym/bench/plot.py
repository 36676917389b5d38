"""The benchmark's report as a picture."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from agentenv_gym.bench.subjects import BASELINE, FLOOR, OURS, PODMAN, SWE_REX
from agentenv_gym.errors import InvalidArgument, SetupError, host_errors

_COLOURS = {OURS: "C0", FLOOR: "C7", PODMAN: "C1", SWE_REX: "C2", BASELINE: "C4"}
_SUFFIXES = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Refuse now what would otherwise fail after the whole run."""
    if path.suffix not in _SUFFIXES:
        raise InvalidArgument(f"the plot {path} must end with one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise InvalidArgument(f"cannot write the plot: {path.parent} is not a folder")
    if not find_spec("matplotlib"):
        raise SetupError("a plot needs matplotlib. Run: pip install 'agentenv-gym[bench]'")


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(13, 7), layout="constrained")
    picture.suptitle("{cpus} CPUs, {cpu}, {backend}".format(**report["host"]))
    left, right = picture.subplots(1, 2, width_ratios=[3, 2])
    _draw_latencies(left, report["figures"])
    _draw_rates(right, report["figures"])
    with host_errors(f"write the plot {path}"):
        picture.savefig(path)


def _draw_latencies(axes: Any, figures: dict[str, Any]) -> None:
    timed = {x.removesuffix(" (ms)"): figures[x] for x in figures if x.endswith(" (ms)")}
    for subject, colour in _COLOURS.items():
        if rows := [(n, each[subject]) for n, each in enumerate(timed.values()) if subject in each]:
            places = [n for n, _ in rows]
            p50, p99 = ([each[name] for _, each in rows] for name in ("p50", "p99"))
            axes.hlines(places, p50, p99, colour, alpha=0.5)
            axes.plot(p50, places, "o", color=colour, label=subject)
            axes.legend()
    axes.set_yticks(range(len(timed)), list(timed))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set(xscale="log", xlabel="ms: a dot at p50, a line to p99")


def _draw_rates(axes: Any, figures: dict[str, Any]) -> None:
    for unit, style in ("steps/s", "o-"), ("episodes/s", "s--"):
        for subject, colour in _COLOURS.items():
            points = sorted(
                (int(found[1]), each[subject]["p50"])
                for name, each in figures.items()
                if (found := re.fullmatch(rf"(\d+) envs \({unit}\)", name)) and subject in each
            )
            if points:
                label = f"{subject}, {unit}"
                axes.plot(*zip(*points, strict=True), style, color=colour, label=label)
                axes.legend()
    axes.grid(alpha=0.3)
    axes.set(xscale="log", yscale="log", xlabel="envs", ylabel="a second")
