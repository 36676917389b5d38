"""An episode's progress: all that a snapshot needs besides the VM."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from agentenv_gym.errors import InvalidArgument

_ATTACHMENT = "episode"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Info:
    """The keys that every `info` has."""

    task_id: str
    step: int = 0
    exit_code: int = -1
    timed_out: bool = False
    output_truncated: bool = False
    env_error: bool = False
    error: str = ""
    checkpoint: str = ""
    shell_exited: bool = False


@dataclass(frozen=True)
class Progress:
    """The last observation and info, and the transcript so far if the env renders."""

    observation: str
    info: Info
    transcript: tuple[str, ...] = ()
    seconds: float = 0.0
    """How long the episode's scripts have run, without the time that they waited for us."""

    def as_reset(self) -> tuple[str, dict[str, Any]]:
        return self.observation, dict(vars(self.info))

    def with_exchange(self, action: str) -> Self:
        entry = f"$ {action.strip()}\n{self.observation}"
        return replace(self, transcript=(*self.transcript, entry))

    def as_attachment(self) -> dict[str, bytes]:
        # A checkpoint belongs to the episode that made it, which will delete it.
        saved = replace(self, info=replace(self.info, checkpoint=""))
        return {_ATTACHMENT: json.dumps(asdict(saved)).encode()}

    @classmethod
    def saved_in(cls, attachment: Callable[[str], bytes | None]) -> Self:
        data = attachment(_ATTACHMENT)
        if data is None:
            raise InvalidArgument(
                "the snapshot is of a bare Sandbox, and holds no episode: use Sandbox.restore"
            )
        saved = json.loads(data)
        return cls(
            **saved | {"info": Info(**saved["info"]), "transcript": tuple(saved["transcript"])}
        )


def printable(text: str) -> str:
    """Defuse what a guest might use to take over the terminal that shows its output."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))
