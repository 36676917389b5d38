"""What a script leaves behind, as text of a bounded length."""

import codecs
from dataclasses import dataclass, field
from typing import Self

from agentenv_gym.guest.protocol import Output
from agentenv_gym.sandbox import terminal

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
        shell_exited: Whether the persistent shell ended during the script, or since the last one.
            Its folder, variables and options are then lost.
    """

    output: str
    exit_code: int
    timed_out: bool = False
    output_truncated: bool = False
    shell_exited: bool = field(default=False, compare=False)

    @classmethod
    def _from_guest(cls, reply: Output, limit: int, is_plain: bool = False) -> Self:
        kept = reply.head + reply.tail
        dropped = max(0, reply.total - len(kept))
        if is_plain and dropped:
            # Nothing that was written after the gap may overwrite what came before it.
            head, tail = _rendered(reply.head), _rendered(reply.tail)
            total, is_cut = len(head) + dropped + len(tail), True
        else:
            head = tail = _rendered(kept) if is_plain else kept
            total = len(head) + dropped
            is_cut = total > limit
        text = both_ends(head, tail, total, limit) if is_cut else _decoded(head)
        exit_code = reply.exit_code if 0 <= reply.exit_code <= 255 else -1
        return cls(text, exit_code, reply.timed_out, is_cut, reply.shell_exited)


def both_ends(head: bytes, tail: bytes, total: int, limit: int) -> str:
    """Keep `limit` of a text's `total` bytes around a marker, and cut no character in two."""
    head, tail = head[: limit // 2], tail[-(limit // 2) :]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    beginning = decoder.decode(head)
    tail = tail[:3].lstrip(_CONTINUATION_BYTES) + tail[3:]
    omitted = total - len(head) + len(decoder.getstate()[0]) - len(tail)
    return beginning + MARKER.format(max(0, omitted)) + _decoded(tail)


def _rendered(data: bytes) -> bytes:
    return terminal.render(_decoded(data)).encode()


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")
