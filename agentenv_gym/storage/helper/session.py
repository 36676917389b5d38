"""The helper's side of one VM's connection."""

import json
import secrets
import socket
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from agentenv_gym.errors import HostError
from agentenv_gym.storage.helper import DISK, WRITES
from agentenv_gym.storage.helper.disk import CopyOnWriteDisk
from agentenv_gym.storage.helper.filesystem import FileSystem, ServedFile
from agentenv_gym.storage.helper.waits import seconds_waited
from agentenv_gym.storage.layers import remote
from agentenv_gym.storage.layers.stack import Stack
from agentenv_gym.storage.local.cache import Cache, fingerprint

_prefetchers = ThreadPoolExecutor(8)


class Session:
    """One client's connection, whose requests it answers and whose files it keeps open."""

    def __init__(self, connection: socket.socket, files: FileSystem) -> None:
        self._connection, self._files = connection, files
        self._resources = ExitStack()
        self._served: dict[str, ServedFile] = {}
        self._disk: CopyOnWriteDisk

    def serve(self) -> None:
        with self._connection, self._connection.makefile("rb") as lines, self._resources:
            try:
                for request in map(json.loads, lines):
                    self._send(**self._answer(request))
            except (OSError, HostError) as error:
                self._report_error(str(error))
            except Exception as error:
                # This is a bug of ours. The client names it, and the log gets the traceback.
                self._report_error(repr(error))
                raise

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        waits = [file.waits for file in self._served.values()]
        match request["ask"]:
            case "open":
                cache = Cache(
                    Path(request["cache"]), request["limit"], outage_seconds=request["outage"]
                )
                for role, names in request["stacks"].items():
                    hot = request["hot"].get(role, [])
                    self._open_stack(cache, Path(request["folder"]), role, names, hot)
                return {"names": {role: file.name for role, file in self._served.items()}}
            case "written":
                return {"ranges": self._disk.unsaved_ranges()}
            case "touched":
                return {"ranges": {role: file.touched() for role, file in self._served.items()}}
            case "stalled":
                return {"stalled": any(each.has_stalled(request["seconds"]) for each in waits)}
            case "waited":
                return {"seconds": seconds_waited(waits, time.monotonic() - request["seconds"])}
            case "fetches":
                moment = time.monotonic() - request["seconds"]
                files = [file for file in self._served.values() if file.is_remote]
                return {
                    "longest": max((x.waits.longest_since(moment) for x in files), default=0.0),
                    "total": seconds_waited((x.fetches for x in files), moment),
                }
        self._disk.mark_saved()
        return {}

    def _open_stack(
        self, cache: Cache, folder: Path, role: str, names: list[str], hot: Iterable[list[int]]
    ) -> None:
        pointers = (folder / (name + remote.SUFFIX) for name in names)
        sources = [pointer.read_bytes() for pointer in pointers if pointer.exists()]
        is_remote = any(not remote.Source.model_validate_json(x).is_in_a_folder for x in sources)
        identity = names, sources, is_remote and cache.outage_seconds
        name = f"{role}-{secrets.token_hex(8) if role == DISK else fingerprint(identity)}"
        file = self._files.find(name)
        if file is None:
            stack = Stack.open(cache, folder, names)
            for start, end in hot if sources else ():
                # If this fails, so does the VM's own read of that range, which reports it.
                _prefetchers.submit(stack.read, start, end - start)
            if role == DISK:
                self._disk = CopyOnWriteDisk(stack, folder / WRITES)
                self._resources.enter_context(closing(self._disk))
            file = ServedFile(name, self._disk if role == DISK else stack, is_remote)
        self._served[role] = self._resources.enter_context(
            self._files.serving(file, self._report_error)
        )

    def _report_error(self, reason: str) -> None:
        self._send(error=reason)
        # The client may have disconnected already.
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def _send(self, **message: Any) -> None:
        # If the client has disconnected, `serve` ends at its next read.
        with suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")
