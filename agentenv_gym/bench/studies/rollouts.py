"""How busy `chat_rollouts` keeps a model."""

import asyncio
import time

from agentenv_gym import Transcript, chat_rollouts
from agentenv_gym.vector.entry_points import make_shell_envs

_COMMANDS = ("ls -la", "head -n 5 /etc/passwd", "echo a note >>notes", "grep -c note notes")


def busy(
    episodes: int = 32,
    turns: int = 20,
    rounds: int = 3,
    think_seconds: float = 2.0,
    task: str = "count-errors",
    command: list[str] | None = None,
) -> None:
    """Play graded episodes, some at once, with a scripted model that thinks before each turn."""
    commands = command or _COMMANDS
    requests: list[tuple[float, float]] = []

    async def model(transcript: Transcript) -> str:
        asked_at = time.monotonic()
        await asyncio.sleep(think_seconds)
        requests.append((asked_at, time.monotonic()))
        script = commands[transcript.turns % len(commands)]
        return f"```bash\n{script}\n```" if transcript.turns + 1 < turns else "Done."

    with make_shell_envs(episodes, autoreset_mode="Disabled", max_steps=turns) as envs:
        # Actors start, and templates are built, before the clock does.
        envs.reset(options={"task": task})
        started = time.monotonic()
        played = [x for (x,) in chat_rollouts(envs, model, [task] * episodes * rounds)]
        seconds = time.monotonic() - started
    if lost := [each.error for each in played if each.reward is None]:
        raise SystemExit(f"{len(lost)} episodes were lost: {lost[0]}")
    thinking = sum(end - start for start, end in requests)
    print(f"{len(played)} episodes of {turns} turns, {episodes} at once, in {seconds:.0f} s")
    print(f"the model had a request for {_covered(requests) / seconds:.1%} of that time")
    print(f"it had {thinking / seconds:.1f} on average, {thinking / seconds / episodes:.1%} of all")


def _covered(spans: list[tuple[float, float]]) -> float:
    """Return the length of the union of some spans of time."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
