"""Describing an evaluation, and finding the folder of an earlier one that it carries on."""

import hashlib
import itertools
import re
from pathlib import Path
from typing import Any

from agentenv_gym.chat.run_folder import Run, RunFolder
from agentenv_gym.episode.task_set import TaskSet
from agentenv_gym.errors import InvalidArgument
from agentenv_gym.evaluation.episodes import still_to_play
from agentenv_gym.settings import EpisodeSettings, NodeSettings, VmSettings
from agentenv_gym.tasks.task import spec_of

_RUNS = Path("runs")
# These change how fast an episode is, and not what it earns.
_HARMLESS = {"pause_after", "suspend_after", "standby", "checkpoint_every"}


def describe(task_set: TaskSet, model: str, k: int, threshold: float, agent: dict[str, Any]) -> Run:
    """Return the record of a run. `agent` has its prompt and how the model is sampled."""
    settings, cache = task_set.settings, task_set.templates.cache
    names = {*VmSettings.model_fields, *EpisodeSettings.model_fields, "image_map"} - _HARMLESS
    rules = settings.model_dump(mode="json", include=names)
    # Their values may be secrets.
    variables = repr(sorted(settings.guest_variables.items())).encode()
    rules["guest_variables"] = hashlib.sha256(variables).hexdigest()
    return Run(
        model=model,
        k=k,
        threshold=threshold,
        store="" if settings.store == NodeSettings().store else settings.store,
        conditions=agent | rules,
        tasks={task.id: spec_of(task).on_this_node(cache).digest() for task in task_set.tasks},
    )


def default_folder(run: Run) -> RunFolder:
    """Return the folder of the same run if that is unfinished, and otherwise a new one.

    A finished run is never reused, since a server may have new weights under an old name.
    """
    stem = re.sub(r"[^\w.-]+", "-", run.model.rstrip("/").rpartition("/")[2]).strip(".-")[:100]
    folders = (RunFolder(_RUNS / f"{stem or 'model'}-{n}") for n in itertools.count(1))
    return next(x for x in folders if not x.path.exists() or _is_unfinished(x, run))


def _is_unfinished(folder: RunFolder, run: Run) -> bool:
    try:
        earlier = folder.run()
        return not earlier.differences(run) and bool(still_to_play(folder, earlier))
    except InvalidArgument:
        return False
