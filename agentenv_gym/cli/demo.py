"""`agentenv-gym demo`."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field

from gymnasium.vector import AutoresetMode
from rich.console import Console
from rich.table import Table

from agentenv_gym.cli.options import AsJson, Config, reserving_stdout
from agentenv_gym.cli.setup import lacks_firecracker
from agentenv_gym.errors import HostError
from agentenv_gym.sandbox.templates.build import started_template
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import load_tasks
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.vector import AgentVectorEnv, make_shell_envs
from agentenv_gym.vmm import backend_name, firecracker_release

_TASKS = ("count-errors", "dump-cache", "pack-release", "top-clients")
_FORKED_TASK = "fix-stats"
_SLOTS = len(_TASKS)


@dataclass
class _Report:
    """What the demo has played and timed."""

    backend: str
    episodes: list[dict[str, object]] = field(default_factory=list)
    branches: list[dict[str, object]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[what] = time.perf_counter() - started


def demo(as_json: AsJson = False, config: Config = None) -> None:
    """Play four tasks in four VMs, then fork one episode into four that earn different rewards."""
    settings = Settings.load(config)
    if lacks_firecracker(settings):
        firecracker_release.install(settings)
    started_template(settings.node, settings.vm).record()
    report = _Report(backend_name(settings))
    console = Console(quiet=as_json, highlight=False, markup=False)
    tasks = {task.id: spec_of(task) for task in load_tasks("shell-basics")}
    console.print(f"Starting {_SLOTS} VMs on {report.backend}, each in a Ray actor...")
    # Ray takes a while to import, and the demo's help does not need it.
    from agentenv_gym.cluster import ray_runtime

    with (
        reserving_stdout(as_json),
        ray_runtime.running(is_quiet=True),
        closing(
            make_shell_envs(
                _SLOTS, autoreset_mode=AutoresetMode.DISABLED, submit_action="submit", config=config
            )
        ) as envs,
    ):
        _play_tasks(envs, [tasks[name].solution() for name in _TASKS], report)
        console.print(_table("Four tasks, each given its own solution", report.episodes))
        _play_branches(envs, tasks[_FORKED_TASK].solution().splitlines(), report)
        title = f"{_FORKED_TASK} has two bugs. Slot 0 fixed one, and was then forked into all four"
        console.print(_table(title, report.branches))
    rows = [{"call": what, "ms": round(1000 * took)} for what, took in report.seconds.items()]
    console.print(_table(f"Time for all {_SLOTS} slots", rows))
    if as_json:
        print(json.dumps(asdict(report), indent=2))


def _play_tasks(envs: AgentVectorEnv, solutions: list[str], report: _Report) -> None:
    envs.reset(options={"task": _TASKS})
    envs.step(solutions)
    rewards = _submit(envs)
    for slot, task in enumerate(_TASKS):
        report.episodes.append({"slot": slot, "task": task, "reward": rewards[slot]})


def _play_branches(envs: AgentVectorEnv, fixes: list[str], report: _Report) -> None:
    first_fix, second_fix = fixes
    # A task's first reset may have to build its template.
    envs.reset(options={"task": _FORKED_TASK})
    with report.timing("reset (restore a snapshot)"):
        envs.reset(options={"task": _FORKED_TASK})
    envs.step([first_fix, *["true"] * (_SLOTS - 1)])
    with report.timing("fork (one live VM into four)"):
        envs.fork([0] * _SLOTS)
    actions = [second_fix, "ls", "sed -i 's/sum/max/' stats.py", "rm -rf /app /bin /etc"]
    envs.step(actions)
    with report.timing("step (echo)"):
        envs.step(["echo hello"] * _SLOTS)
    with report.timing("submit (grade, each in a fresh VM)"):
        rewards = _submit(envs)
    for slot, action in enumerate(actions):
        report.branches.append({"slot": slot, "next action": action, "reward": rewards[slot]})


def _submit(envs: AgentVectorEnv) -> list[float]:
    _, rewards, _, _, info = envs.step(["submit"] * _SLOTS)
    if info["env_error"].any():
        raise HostError(info["error"][info["env_error"]][0])
    return [float(reward) for reward in rewards]


def _table(title: str, rows: list[dict[str, object]]) -> Table:
    table = Table(*rows[0], title=f"\n{title}", title_justify="left", title_style="bold")
    table.min_width = len(title)
    for row in rows:
        table.add_row(*map(str, row.values()))
    return table
