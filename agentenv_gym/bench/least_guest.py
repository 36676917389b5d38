"""Process 1 of the floor's guest: it passes text to one bash, and that bash's output back.

There is no container, time limit or clock. This runs in the guest, and imports nothing of ours.
"""

import glob
import os
import socket
import subprocess
import time
from collections.abc import Iterator

VSOCK_PORT = 52
END = b"\0"
"""The host has bash print this after each command."""

_ROOT = "/run/root"
_SET_UP = f"""
    busybox mount -t tmpfs run /run
    busybox mkdir /run/image /run/disk {_ROOT}
    busybox mount -t erofs -o ro /dev/vdb /run/image
    busybox mount -t ext4 -o noinit_itable,no_prefetch_block_bitmaps /dev/vdc /run/disk
    cd /run/disk
    busybox mkdir files work
    busybox mount -t overlay -o lowerdir=/run/image,upperdir=files,workdir=work root {_ROOT}
    busybox mount -t proc proc {_ROOT}/proc
"""


def main() -> None:
    variables = {"PATH": "/usr/bin", "LANG": "C.UTF-8"}
    subprocess.run(["/usr/bin/busybox", "sh", "-ec", _SET_UP], env=variables, check=True)
    commands, typed = os.pipe()
    printed, output = os.pipe()
    enter = ["/usr/bin/busybox", "chroot", _ROOT, "/bin/bash"]
    subprocess.Popen(enter, stdin=commands, stdout=output, stderr=output, env=variables)
    for stream in _connections():
        while command := _read(stream):
            os.write(typed, command)
            reply = b""
            while not reply.endswith(END):
                reply += os.read(printed, 1 << 16)
            os.write(stream, reply)


def _connections() -> Iterator[int]:
    if os.environ["AGENT_LINK"] == "serial":
        while not (ports := glob.glob("/dev/vport*")):
            time.sleep(0.01)
        port = os.open(ports[0], os.O_RDWR)
        while True:
            yield port
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
    listener.listen()
    while True:
        with listener.accept()[0] as connection:
            yield connection.fileno()


def _read(stream: int) -> bytes:
    try:
        return os.read(stream, 4096)
    except OSError:
        # A snapshot has reset the connection.
        return b""


if __name__ == "__main__":
    main()
