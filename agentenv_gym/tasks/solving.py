"""Running a task's published solution."""

from contextlib import suppress

from agentenv_gym.errors import SandboxOSError
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.vm import trees
from agentenv_gym.tasks import scripts, variables
from agentenv_gym.tasks.config import AGENT_LOGS
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.templates import Templates

SOLVE = "solve.sh"

_SOLUTION_FOLDER, _SOLUTION_LOG = "/solution", f"{AGENT_LOGS}/oracle.txt"
_SOLUTION_SECONDS = 600.0
_SHOWN_OUTPUT = 1000


def has_solution(task: TaskSpec) -> bool:
    return task.files(task.solution_folder).find(SOLVE) is not None


def solve(vm: ManagedVm, task: TaskSpec, templates: Templates) -> str:
    """Run the solution as Harbor's oracle agent does. Return how it failed, if it did."""
    solution, config = task.files(task.solution_folder), task.config
    env = variables.expand(task, "solution", config.solution.env, templates.settings)
    path, seconds = f"{_SOLUTION_FOLDER}/{SOLVE}", config.agent.timeout_sec or _SOLUTION_SECONDS
    with vm.using() as machine:
        guest = machine.guest
        parts = solution.parts(task.folder / task.solution_folder, templates.cache)
        if task.step:
            guest.remove(_SOLUTION_FOLDER)
        guest.write_tree(_SOLUTION_FOLDER, [trees.folder(0o755)])
        guest.write_tree(_SOLUTION_FOLDER, parts)
        command = scripts.command_for(path, guest.read_file(path))
        env = {"DEBIAN_FRONTEND": "noninteractive"} | env
        result = scripts.run(guest, f"exec >>{_SOLUTION_LOG} 2>&1; {command}", seconds, "", env)
        if not result.exit_code:
            return ""
        said = b""
        # The solution may have removed its own log.
        with suppress(SandboxOSError):
            said = guest.read_ends(_SOLUTION_LOG, scripts.OUTPUT_BYTES)
    ending = scripts.ending(result, seconds)
    return f"{SOLVE} {ending}{said[-_SHOWN_OUTPUT:].decode(errors='replace')}"
