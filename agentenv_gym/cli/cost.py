"""`agentenv-gym cost`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from agentenv_gym.bench.cost import Prices, replay
from agentenv_gym.cli.options import AsJson, Config
from agentenv_gym.env import ShellEnv
from agentenv_gym.env.trace import read_episodes
from agentenv_gym.host import progress

_LITTLE_IDLE_SHARE = 0.5
_BAR_WIDTH = 50


def cost(
    trace: Annotated[Path, typer.Argument(help="A file that RecordTrace wrote.")],
    cpu_price: Annotated[float, typer.Option(min=0, help="Of one CPU for an hour.")],
    memory_price: Annotated[float, typer.Option(min=0, help="Of one GiB for an hour.")],
    envs: Annotated[int, typer.Option(min=1, help="How many environments to price.")] = 300,
    hours: Annotated[float, typer.Option(min=0, help="For how long.")] = 720,
    tasks: Annotated[list[str] | None, typer.Option(help="The trace's tasks. Repeatable.")] = None,
    copies: Annotated[int, typer.Option(min=1, help="Envs to replay in, side by side.")] = 8,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Replay a trace in real time, and price it when billed by use and by request."""
    episodes, prices = read_episodes(trace), Prices(cpu_price, memory_price)
    with progress.working(f"Replaying {trace}"):
        used = replay(episodes, lambda: ShellEnv(tasks or "shell-basics", config=config), copies)
    bills = {
        "by_request": envs * hours * prices.of(used.allocated_cpus, used.allocated_gib),
        "by_use": envs * hours * prices.of(used.used_cpus, used.used_gib),
    }
    ratios = {
        "cpu": used.allocated_cpus / used.used_cpus,
        "memory": used.allocated_gib / used.used_gib,
    }
    is_busy = used.idle_share < _LITTLE_IDLE_SHARE
    if as_json:
        report = {"per_env": asdict(used), "ratios": ratios, "cost": bills}
        print(json.dumps(report | {"too_little_idle_time": is_busy}, indent=2))
        return
    print(f"The envs waited for the policy {used.idle_share:.0%} of the time.")
    print(f"Allocated ÷ used: CPU {ratios['cpu']:.1f}, memory {ratios['memory']:.1f}")
    print(f"\n{envs} environments for {hours:g} hours, billed")
    for name, bill in bills.items():
        bar = "█" * round(_BAR_WIDTH * bill / (max(bills.values()) or 1)) or "▏"
        print(f"  {name.replace('_', ' '):12}{bar:{_BAR_WIDTH}} {bill:,.2f}")
    if is_busy:
        print("\nThis workload has too little idle time to gain from pausing or suspending.")
