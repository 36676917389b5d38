"""The requests that compare a container with its template, or observe its processes."""

import errno
import os
from collections.abc import Iterable
from typing import TypeVar

from . import baseline, files
from . import protocol as wire
from .baseline import Baseline
from .calls import Call, cancelled
from .container import Container
from .links import Resolver
from .tracing import Trace
from .watching import Watch

Request = (
    wire.SaveBaseline
    | wire.ListChanges
    | wire.ReadOriginal
    | wire.Revert
    | wire.Digest
    | wire.Resolve
    | wire.StartTrace
    | wire.EndTrace
    | wire.StartWatch
    | wire.EndWatch
)
T = TypeVar("T")

_PAGE_BYTES = 1 << 18


class Inspector:
    """Answers those requests for one container, without running any of its programs."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._baseline: Baseline | None = None
        self._trace: Trace | None = None
        self._watch: Watch | None = None

    async def answer(self, call: Call, request: Request) -> wire.Message | None:
        """Return the call's last reply. None stands for `Done`."""
        container = self._container
        match request:
            case wire.SaveBaseline():
                self._baseline = Baseline(container.overlay)
                # A template is saved next. Otherwise each of its VMs would write the same data out.
                os.sync()
            case wire.ListChanges(path):
                with container.files():
                    top = os.path.realpath(container.absolute(path))
                return await _send(call, _begun(self._baseline).changes(top))
            case wire.ReadOriginal(path, offset, count):
                return _begun(self._baseline).read(path, offset, count)
            case wire.Revert(added, others):
                with container.files():
                    for path in _paths(added):
                        files.remove(path)
                    lacking = [x for x in _paths(others) if not _begun(self._baseline).restore(x)]
                return await _send(call, zip(lacking))
            case wire.Digest(paths):
                with container.files():
                    digests = list(map(baseline.digest, _paths(paths)))
                return await _send(call, zip(digests))
            case wire.Resolve(paths):
                with container.files():
                    real = [path for path, *_ in map(Resolver().resolve, _paths(paths))]
                return await _send(call, zip(real))
            case wire.StartTrace():
                self._trace = Trace()
            case wire.EndTrace():
                _begun(self._trace).stop()
                with container.files():
                    uses = _begun(self._trace).uses(container.workdir)
                return await _send(call, uses)
            case wire.StartWatch():
                self._watch = Watch(container.overlay)
            case wire.EndWatch():
                container.group.kill()
                return await _send(call, _begun(self._watch).stop())
        return None


async def _send(call: Call, rows: Iterable[Iterable[object]]) -> wire.Rows:
    """Send rows a page at a time, and return the last page."""
    page = bytearray()
    for row in rows:
        page += os.fsencode("\0".join(map(str, row)) + "\0")
        if len(page) >= _PAGE_BYTES:
            if not await call.ask(wire.Rows(bytes(page), is_last=False)):
                raise cancelled()
            page.clear()
    return wire.Rows(bytes(page), is_last=True)


def _paths(joined: bytes) -> list[str]:
    return os.fsdecode(joined).split("\0")[:-1]


def _begun(thing: T | None) -> T:
    if thing is None:
        raise OSError(errno.ESRCH, "the request that must come first has not been made")
    return thing
