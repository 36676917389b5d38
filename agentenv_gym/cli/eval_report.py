"""What `agentenv-gym eval` prints: its progress, and then its figures."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from agentenv_gym.chat.transcript import Transcript
from agentenv_gym.cli.tables import print_table
from agentenv_gym.evaluation.estimates import Estimate
from agentenv_gym.host.text import printable


@contextmanager
def showing_progress(total: int, threshold: float) -> Iterator[Callable[[Transcript], None]]:
    """Yield a function that reports an episode: in a bar on a terminal, and else as a line."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    counts: Counter[str] = Counter()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Starting", total=total)

        def report(episode: Transcript) -> None:
            reward = episode.reward
            verdict = "lost" if reward is None else "passed" if reward >= threshold else "failed"
            counts[verdict] += 1
            done = counts["passed"] + counts["failed"]
            tally = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "lost"))
            progress.update(bar, completed=done, description=tally)
            if reward is None or not console.is_terminal:
                why = episode.error if reward is None else episode.ending
                console.print(_one_line(f"[{done}/{total}] {episode.task_id}: {verdict}, {why}"))

        yield report


def print_scores(scores: dict[str, Any], folder: Path) -> None:
    k, overall = scores["k"], scores["overall"]
    rows = [_row(_one_line(task["id"]), task, k) for task in scores["tasks"]]
    print_table([*rows, _row(f"all {len(rows)} tasks" if rows[1:] else "all", overall, k)])
    endings = ", ".join(f"{count} {name}" for name, count in scores["endings"].items())
    print(f"\nIntervals are 95%. Endings: {endings or 'none'}.")
    print(
        f"Tokens: {overall['prompt_tokens']:,} read, {overall['completion_tokens']:,} written. "
        f"The episodes took {overall['seconds']:,.0f} s in all, {overall['model_seconds']:,.0f} s "
        f"of it waiting for the model. This command took {scores['elapsed_seconds']:,.0f} s."
    )
    for warning in scores["warnings"]:
        print(_one_line(warning))
    print(f"To read the episodes, run: agentenv-gym view {shlex.quote(str(folder))}")


def _row(name: str, figures: dict[str, Any], k: int) -> dict[str, object]:
    reward = figures["mean_reward"]
    return {
        "task": name,
        "passed": f"{figures['passed']}/{figures['episodes']}",
        "pass@1": _rate(figures["pass@1"]),
        f"pass@{k}": _rate(figures["pass@k"]),
        "reward": "" if reward is None else f"{reward:.2f}",
        "lost": figures["lost"],
        "tokens": figures["prompt_tokens"] + figures["completion_tokens"],
        "seconds": f"{figures['seconds']:.0f}",
    }


def _rate(estimate: Estimate | None) -> str:
    return "{value:.1%} ({low:.0%} to {high:.0%})".format(**estimate) if estimate else ""


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
