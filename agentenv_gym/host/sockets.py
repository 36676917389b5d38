"""Unix sockets in folders of any depth."""

import os
import socket
from pathlib import Path


def dial(folder: Path, name: str, timeout: float) -> socket.socket:
    # A socket's path may have 107 bytes, so this goes through a descriptor of the folder.
    handle = os.open(folder, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(f"/proc/self/fd/{handle}/{name}")
            return connection.dup()
    finally:
        os.close(handle)
