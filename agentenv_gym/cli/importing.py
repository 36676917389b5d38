"""What `agentenv-gym tasks import swe` prints."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from agentenv_gym.host.text import printable
from agentenv_gym.tasks.swe.importing import Outcome


def report_import(outcomes: Iterable[Outcome], folder: Path, as_json: bool) -> bool:
    """Print each row's outcome as it comes. Tell whether all were imported."""
    seen = []
    for outcome in outcomes:
        seen.append(outcome)
        line = f"{outcome.state:10} {outcome.id}: {outcome.reason}".strip().removesuffix(":")
        if not as_json:
            print(printable(line.replace("\n", "\n    ")), flush=True)
    counts = Counter(outcome.state for outcome in seen)
    summary = (
        f"Wrote {len(seen) - counts['refused']} tasks to {folder}. Rows refused: "
        f"{counts['refused']}. Tasks whose image could not be started: {counts['unverified']}."
    )
    print(json.dumps([x._asdict() for x in seen], indent=2) if as_json else summary)
    return not counts["refused"]
