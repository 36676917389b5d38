"""What a script leaves behind, as text of a bounded length."""

import codecs
from dataclasses import dataclass
from typing import Self

from agentenv_gym.guest.protocol import Output

MARKER = "\n[... {} bytes omitted ...]\n"
MAX_MARKER_LENGTH = len(MARKER.format(2**64))

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Result:
    """How a script ended.

    Attributes:
        output: Standard output and error, in the order written. Invalid UTF-8 becomes U+FFFD.
        exit_code: The script's status, or -1 if it did not finish.
        timed_out: Whether the rest of the script was dropped at its time limit.
        output_truncated: Whether the middle of the output was replaced by a marker.
    """

    output: str
    exit_code: int
    timed_out: bool = False
    output_truncated: bool = False

    @classmethod
    def _from_guest(cls, reply: Output, limit: int) -> Self:
        kept = reply.head + reply.tail
        is_cut = max(reply.total, len(kept)) > limit
        text = _both_ends(kept, reply.total, limit) if is_cut else kept.decode(errors="replace")
        exit_code = reply.exit_code if 0 <= reply.exit_code <= 255 else -1
        return cls(text, exit_code, reply.timed_out, is_cut)


def _both_ends(kept: bytes, total: int, limit: int) -> str:
    """Keep `limit` bytes at most, and cut no character in two."""
    head, tail = kept[: limit // 2], kept[-(limit // 2) :]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    beginning = decoder.decode(head)
    tail = tail[:3].lstrip(_CONTINUATION_BYTES) + tail[3:]
    omitted = total - len(head) + len(decoder.getstate()[0]) - len(tail)
    return beginning + MARKER.format(max(0, omitted)) + tail.decode(errors="replace")
