"""`agentenv-gym tasks build`: a suite's images and templates, on one host or on a cluster."""

import json
import sys
from collections.abc import Iterator

from agentenv_gym.cli.options import reserving_stdout
from agentenv_gym.host import cpu
from agentenv_gym.host.text import encodable, printable
from agentenv_gym.host.threads import as_they_finish
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import building
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.suites import Suite
from agentenv_gym.tasks.task import spec_of


def build_suite(suite: Suite, settings: Settings, jobs: int | None, as_json: bool) -> bool:
    """Build all the tasks, whichever of them fail. Tell whether none did."""
    tasks, errors = [spec_of(task) for task in suite.tasks.values()], {}

    def note(name: str, error: str) -> None:
        errors[name] = encodable(error)
        if not as_json:
            lines = [f"FAIL {name}", *error.split("\n")] if error else [f"ok   {name}"]
            print(printable("\n     ".join(lines)), flush=True)

    for name, reason in suite.refusals.items():
        note(name, reason)
    building.announce(tasks, settings)
    with reserving_stdout(as_json):
        for count, (task, error) in enumerate(_build_all(tasks, settings, jobs), 1):
            note(task.id, error)
            print(f"Finished {count} of {len(tasks)}.", file=sys.stderr)
    failed = sum(map(bool, errors.values()))
    if as_json:
        print(json.dumps([{"id": name, "error": errors[name]} for name in suite.sources], indent=2))
    else:
        print(f"{len(errors) - failed} built, {failed} failed")
    return not failed


def _build_all(
    tasks: list[TaskSpec], settings: Settings, jobs: int | None
) -> Iterator[tuple[TaskSpec, str]]:
    if tasks and settings.has_shared_store:
        # Ray takes a second to import.
        from agentenv_gym.cluster import ray_runtime
        from agentenv_gym.cluster.building import build_all

        if ray_runtime.has_cluster():
            return build_all(tasks, settings, jobs)
    return as_they_finish(building.Builder(settings).build, tasks, jobs or cpu.count())
