"""`agentenv-gym top`."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table

from agentenv_gym.cli.options import AsJson, Config
from agentenv_gym.sandbox.idling import memory_budget, usage
from agentenv_gym.sandbox.idling.stats import Stats
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache


def top(
    every: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 2.0,
    once: Annotated[bool, typer.Option("--once", help="Show one update, and exit.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Watch this node's VMs: their states, what they were allocated, and what they use."""
    settings = Settings.load(config)

    def look() -> Stats:
        return usage.summary(usage.of_node(Cache.of(settings)))

    last = look()
    if as_json:
        print(json.dumps(last, indent=2))
        return
    # Ctrl-C is the usual way to leave.
    with Live(auto_refresh=False) as screen, suppress(KeyboardInterrupt):
        while True:
            started = time.monotonic()
            time.sleep(every)
            before, last = last, look()
            seconds = last["cpu"]["used_seconds"] - before["cpu"]["used_seconds"]
            cpus = max(0.0, seconds) / (time.monotonic() - started)
            screen.update(
                _page(last, cpus, memory_budget.budget_bytes(settings) >> 20), refresh=True
            )
            if once:
                return


def _page(stats: Stats, cpus: float, budget_mib: int) -> Group:
    resources = Table("", "allocated", "used", "ratio", box=None)
    memory = stats["memory"]
    for name, allocated, used in (
        ("CPUs", stats["cpu"]["allocated"], cpus),
        ("MiB", memory["allocated_mib"], memory["used_mib"]),
    ):
        ratio = f"{allocated / used:.1f}" if used else "-"
        resources.add_row(name, f"{allocated:,}", f"{used:,.2f}", ratio)
    columns = "count", "p50", "p90", "p99"
    latencies = Table("ms", *columns, box=None)
    for name, figures in stats["latency_ms"].items():
        cells = {column: f"{value:g}" for column, value in figures.items()}
        latencies.add_row(name, *(cells.get(column, "-") for column in columns))
    groups: dict[str, Mapping[str, object]] = {
        "VMs": stats["vms"],
        "Standbys": stats["standbys"],
        "Cache": stats["cache"],
        "Outages": stats["outages"],
        "Errors": stats["errors"],
    }
    lines = (
        f"{title}: " + ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items())
        for title, counts in groups.items()
    )
    return Group(*lines, f"Memory budget: {budget_mib:,} MiB", "", resources, "", latencies)
