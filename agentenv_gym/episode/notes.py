"""Telling a language model how its command ended, which an observation alone does not."""

from collections.abc import Mapping
from typing import Any

OVER = "The episode is over."


def with_notes(observation: str, info: Mapping[str, Any], *, is_over: bool) -> str:
    """Add a line to a step's output if it timed out, failed or ended the episode."""
    notes = [
        "The command timed out." * info["timed_out"],
        f"Exit code {info['exit_code']}." * (info["exit_code"] > 0),
        OVER * is_over,
    ]
    if not any(notes):
        return observation
    return "\n".join(filter(None, [observation.removesuffix("\n"), *notes]))
