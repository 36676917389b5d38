"""A run's figures, by task and overall, as `eval --json` prints them and the page shows them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from agentenv_gym.chat.run_folder import Run
from agentenv_gym.chat.transcript import Transcript
from agentenv_gym.evaluation.estimates import Count, pass_at

_SUMMED = ("prompt_tokens", "completion_tokens", "seconds", "model_seconds")
_MAX_ERRORS_SHOWN = 5


def outline(transcript: Transcript) -> Transcript:
    """Return a transcript without its long parts, so that a large run fits in memory."""
    return transcript.model_copy(update={"messages": [], "tools": [], "grader_output": ""})


def scores(run: Run, transcripts: Iterable[Transcript]) -> dict[str, Any]:
    by_task: dict[str, list[Transcript]] = {task: [] for task in run.tasks}
    for transcript in transcripts:
        by_task.setdefault(transcript.task_id, []).append(outline(transcript))
    tasks = [{"id": name, **_figures(run, [own])} for name, own in sorted(by_task.items())]
    everything = [each for own in by_task.values() for each in own]
    missing = sum(max(0, run.k - task["episodes"]) for task in tasks) if run.tasks else 0
    return {
        "model": run.model,
        "k": run.k,
        "threshold": run.threshold,
        "overall": _figures(run, list(by_task.values())) | {"missing": missing},
        "endings": dict(Counter(each.ending for each in everything).most_common()),
        "warnings": _warnings(everything, missing),
        "tasks": tasks,
    }


def _figures(run: Run, tasks: Sequence[list[Transcript]]) -> dict[str, Any]:
    """Return the figures of some tasks. Lost episodes count in the tokens and the time alone."""
    rewards = [[each.reward for each in own if each.reward is not None] for own in tasks]
    counts = [Count(sum(x >= run.threshold for x in own), len(own)) for own in rewards]
    means = [statistics.fmean(own) for own in rewards if own]
    episodes = sum(count.episodes for count in counts)
    return {
        "episodes": episodes,
        "passed": sum(count.passed for count in counts),
        "lost": sum(map(len, tasks)) - episodes,
        "pass@1": pass_at(1, counts),
        "pass@k": pass_at(run.k, counts),
        "mean_reward": statistics.fmean(means) if means else None,
    } | {name: sum(getattr(each, name) for own in tasks for each in own) for name in _SUMMED}


def _warnings(transcripts: list[Transcript], missing: int) -> list[str]:
    """Say what may have made the score lower than the model deserves, or left it incomplete."""
    scored = [each for each in transcripts if each.reward is not None]
    warnings = []
    if missing:
        warnings.append(f"Episodes without a score: {missing}. Run eval again to play them.")
    if unstarted := sum(each.ending == "context_full" and not each.turns for each in scored):
        warnings.append(
            f"Episodes whose first request did not fit the model's context: {unstarted}. Check "
            "the server's context length, and --max-tokens."
        )
    elif scored and not any(each.commands for each in scored):
        warnings.append("No episode ran a command. The other kind of --commands may suit better.")
    errors = Counter(
        ("Lost" if each.reward is None else "Scored with an error", each.error.partition("\n")[0])
        for each in transcripts
        if each.error
    )
    for (kind, error), times in errors.most_common(_MAX_ERRORS_SHOWN):
        warnings.append(f"{kind} ({times}): {error[:300]}")
    return warnings
