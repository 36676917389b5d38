"""The agent's end of the connection to the host: a virtio-serial port if there is one, or vsock."""

import glob
import os
import socket
import time
from contextlib import suppress

from .output import Pump
from .protocol import VSOCK_PORT, Decoder, Message, encode

_READ_BYTES = 1 << 16


class Link:
    """Receives requests and sends replies. The host may connect anew between requests."""

    def __init__(self, pump: Pump) -> None:
        self._pump = pump
        self._decoder = Decoder()
        self._listener: socket.socket | None = None
        self._stream: int | None = None
        if os.environ["AGENT_LINK"] == "serial":
            self._stream = _open_serial_port()
        else:
            self._listener = socket.socket(socket.AF_VSOCK)
            self._listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
            self._listener.listen()

    def receive(self) -> tuple[int, Message]:
        while (request := self._decoder.take()) is None:
            watched = [] if self._stream is None else [self._stream]
            watched += [self._listener.fileno()] if self._listener else []
            ready = self._pump.wait(watched, None)
            if self._listener and self._listener.fileno() in ready:
                self._replace_stream(self._listener.accept()[0].detach())
            else:
                self._read(ready[0])
        return request

    def send(self, request_id: int, reply: Message) -> None:
        assert self._stream is not None
        frame = memoryview(encode(request_id, reply))
        with suppress(ConnectionError):
            while frame:
                frame = frame[os.write(self._stream, frame) :]

    def _read(self, stream: int) -> None:
        try:
            data = os.read(stream, _READ_BYTES)
        except OSError:
            data = b""
        if data:
            self._decoder.feed(data)
        elif self._listener:
            self._replace_stream(None)

    def _replace_stream(self, stream: int | None) -> None:
        if self._stream is not None:
            os.close(self._stream)
        self._stream, self._decoder = stream, Decoder()


def _open_serial_port() -> int:
    # The driver creates its ports in the background, and there is no udev to announce them.
    while not (ports := glob.glob("/dev/vport*")):
        time.sleep(0.01)
    return os.open(ports[0], os.O_RDWR)
