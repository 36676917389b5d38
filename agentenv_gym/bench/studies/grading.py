"""What guarded grading adds to the time of a grade."""

import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

from agentenv_gym import load_tasks
from agentenv_gym.bench.studies.support import timed
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import solving
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.graders import Graders
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates


def guarded(tasks: str = "shell-basics", repeats: int = 5, config: Path | None = None) -> None:
    """Grade each task's solution plainly and guarded, in turns. Separate tasks are made shared."""
    templates = Templates(Settings.load(config))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for task in load_tasks(tasks):
            plain, guard = _medians(_as_shared(spec_of(task), Path(scratch)), templates, repeats)
            rows.append((plain, guard))
            print(f"{task.id}: plain {plain:.0f} ms, guarded {guard:.0f} ms, {guard / plain:.2f}")
    plain, guard = map(sum, zip(*rows, strict=True))
    print(f"all {len(rows)}: plain {plain:.0f} ms, guarded {guard:.0f} ms, {guard / plain:.2f}")
    print(f"worst: {max(slow / quick for quick, slow in rows):.2f}")


def _as_shared(task: TaskSpec, scratch: Path) -> TaskSpec:
    if not task.config.verifier.is_separate:
        return task
    copy = shutil.copytree(task.folder, scratch / task.id)
    (copy / "task.toml").write_text(task.toml.read_text().replace('"separate"', '"shared"'))
    return spec_of(load_tasks(copy)[0])


def _medians(task: TaskSpec, templates: Templates, repeats: int) -> list[float]:
    graders = Graders(templates)
    both = graders.plain(task), graders.guarded(task)
    with templates.start(task) as vm:
        solving.solve(vm, task, templates)
        rounds = [[timed(partial(each.grade, vm)) for each in both] for _ in range(repeats)]
    if wrong := [grade for pair in rounds for grade, _ in pair if grade.reward != 1]:
        raise SystemExit(f"the solution of {task.id} got {wrong[0]}")
    return [statistics.median(ms for _, ms in times) for times in zip(*rounds, strict=True)]
