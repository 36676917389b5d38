"""A link to an HTTP server that can be slowed, cut or made to refuse requests."""

import math
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from agentenv_gym.host import threads

DROP = b""
"""The reply that closes the connection without a word."""

_REQUEST = re.compile(rb"[A-Z]{3,6} /\S* HTTP/1")
_BUFFER_BYTES = 1 << 18


def refusal(status: int, body: str = "", retry_after: object = None) -> bytes:
    """Return a whole HTTP reply, for `Proxy.intercept`."""
    lines = [f"HTTP/1.1 {status} Refused", f"Content-Length: {len(body)}", "Connection: close"]
    if retry_after is not None:
        lines.append(f"Retry-After: {retry_after}")
    return "\r\n".join([*lines, "", body]).encode()


SLOW_DOWN = refusal(503, "<Error><Code>SlowDown</Code><Message>Reduce your rate.</Message></Error>")


@dataclass
class _Connection:
    client: socket.socket
    server: socket.socket
    reply_bytes: int = 0
    """How much of the reply to the latest request has been read."""


class Proxy:
    """A TCP relay on loopback, which counts, slows, holds back or replaces a server's replies.

    Attributes:
        address: The host and port to connect to, in place of the server's.
        sent: How many bytes of replies have passed.
        flowing: Replies are held back while this is cleared.
        intercept: Is given the beginning of each request, and may return the reply to it.
        cut_after_bytes: A longer reply breaks off here.
    """

    def __init__(self, address: str, bytes_per_second: float = math.inf) -> None:
        host, port = address.removeprefix("http://").rstrip("/").split(":")
        self._server = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.flowing = threading.Event()
        self.mend()
        self.bytes_per_second, self.sent = bytes_per_second, 0
        self._lock, self._free_at = threading.Lock(), 0.0

    def __enter__(self) -> Self:
        threads.start("proxy", self._accept)
        return self

    def __exit__(self, *exception: object) -> None:
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def mend(self) -> None:
        """Pass everything on again, at full speed."""
        self.intercept: Callable[[str], bytes | None] = lambda request: None
        self.cut_after_bytes = self.bytes_per_second = math.inf
        self.flowing.set()

    def _accept(self) -> None:
        # Closing the listener ends this thread with an error.
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                threads.start("proxy", self._serve, client)

    def _serve(self, client: socket.socket) -> None:
        # The server may be down, and either side may hang up at any time.
        with suppress(OSError), client, socket.create_connection(self._server) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = _Connection(client, server)
            replies = threads.start("proxy", self._relay_replies, connection)
            with suppress(OSError):
                self._relay_requests(connection)
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            replies.join()

    def _relay_requests(self, connection: _Connection) -> None:
        while data := connection.client.recv(_BUFFER_BYTES):
            if _REQUEST.match(data):
                connection.reply_bytes = 0
                if (reply := self.intercept(data.decode("latin-1"))) is not None:
                    _answer(connection.client, reply)
                    return
            connection.server.sendall(data)

    def _relay_replies(self, connection: _Connection) -> None:
        # Either side may hang up at any time.
        with suppress(OSError):
            while data := connection.server.recv(_BUFFER_BYTES):
                self.flowing.wait()
                self._pace(len(data))
                allowed = int(min(len(data), max(0, self.cut_after_bytes - connection.reply_bytes)))
                connection.reply_bytes += len(data)
                connection.client.sendall(data[:allowed])
                if allowed < len(data):
                    break
        with suppress(OSError):
            connection.client.shutdown(socket.SHUT_RDWR)

    def _pace(self, size: int) -> None:
        with self._lock:
            self.sent += size
            # The slack makes up for sleeps that overrun.
            start = max(self._free_at, time.monotonic() - 0.01)
            self._free_at = due = start + size / self.bytes_per_second
        time.sleep(max(0, due - time.monotonic()))


def _answer(client: socket.socket, reply: bytes) -> None:
    client.sendall(reply)
    client.shutdown(socket.SHUT_WR)
    # Closing a socket that has unread data would reset it, and the client could miss the reply.
    while client.recv(_BUFFER_BYTES):
        pass
