"""Unix sockets in folders of any depth."""

import os
import socket
from pathlib import Path


def dial(folder: Path, name: str, timeout: float) -> socket.socket:
    # A socket's path may have 107 bytes, so this goes through a descriptor. A jailed process may
    # have put a link in its socket's place.
    handle = os.open(folder / name, os.O_PATH | os.O_NOFOLLOW)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(f"/proc/self/fd/{handle}")
            return connection.dup()
    finally:
        os.close(handle)
