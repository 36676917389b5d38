"""The faults, and the thread that inflicts one after another."""

import logging
import math
import os
import random
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from agentenv_gym.bench.chaos.testbed import Testbed
from agentenv_gym.bench.services import proxy
from agentenv_gym.bench.services.proxy import Proxy
from agentenv_gym.bench.services.servers import Server

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 2.0, 8.0
_FAULT_SECONDS = 2.0, 12.0
# An episode may learn of a fault some time after it has ended, as Ray does of a dead node.
_AFTERMATH_SECONDS = 5.0
_SLOW_BYTES_PER_SECOND = 200_000
_CUT_BYTES = 20_000


class Faults:
    """Inflicts every kind of fault once, in a seeded order, and then again in another.

    Attributes:
        counts: How often each kind has been inflicted.
        calm: No fault begins or lasts while this lock is held.
    """

    def __init__(self, testbed: Testbed, seed: int) -> None:
        self._testbed, self._random = testbed, random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.calm = threading.Lock()
        self._last_harm = -math.inf
        store, registry = testbed.store_link, testbed.registry_link
        too_many = proxy.refusal(429, retry_after=2)
        self._harmful: dict[str, Callable[[], None]] = {
            "kill a VMM": partial(self._kill_one, testbed.vmms),
            "kill an actor": partial(self._kill_one, testbed.actors),
            "kill a file helper": partial(self._kill_one, testbed.helpers),
            "kill a node": testbed.replace_second_node,
            "fill a disk": self._fill_disk,
        }
        # These must cost no episode.
        self._outages: dict[str, Callable[[], None]] = {
            "stop the store": partial(self._stop, testbed.store),
            "throttle the store": partial(self._spoil, store, intercept=lambda _: proxy.SLOW_DOWN),
            "cut the store's replies": partial(self._spoil, store, cut_after_bytes=_CUT_BYTES),
            "slow the store": partial(self._spoil, store, bytes_per_second=_SLOW_BYTES_PER_SECOND),
            "stop the registry": partial(self._stop, testbed.registry),
            "throttle the registry": partial(self._spoil, registry, intercept=lambda _: too_many),
            "cut the registry's replies": partial(
                self._spoil, registry, cut_after_bytes=_CUT_BYTES
            ),
        }

    def may_have_harmed(self, since: float) -> bool:
        """Tell whether a fault that may cost an episode has acted since a monotonic time."""
        return self._last_harm + _AFTERMATH_SECONDS > since

    def inflict_until(self, deadline: float) -> None:
        """Inflict faults until a monotonic time, and until every kind has had a turn."""
        kinds = self._harmful | self._outages
        while True:
            for name in self._random.sample(list(kinds), len(kinds)):
                time.sleep(self._random.uniform(*_PAUSE_SECONDS))
                if time.monotonic() > deadline and self.counts.total() >= len(kinds):
                    return
                with self._inflicting(name):
                    kinds[name]()

    def inflict_one_outage(self, moment: float, seconds: float) -> None:
        """At a monotonic time, stop both the store and the registry for a while."""
        time.sleep(max(0.0, moment - time.monotonic()))
        with self._inflicting("stop the store and the registry"):
            self._stop(self._testbed.store, self._testbed.registry, seconds=seconds)

    @contextmanager
    def _inflicting(self, name: str) -> Iterator[None]:
        with self.calm:
            self.counts[name] += 1
            logger.info("fault: %s", name)
            if is_harmful := name in self._harmful:
                self._last_harm = math.inf
            yield
            if is_harmful:
                self._last_harm = time.monotonic()

    def _kill_one(self, find: Callable[[], list[psutil.Process]]) -> None:
        # One number is drawn however many processes there are, so that the seed fixes later faults.
        position = self._random.random()
        while True:
            # The chosen process may end by itself first.
            with suppress(psutil.NoSuchProcess):
                if found := find():
                    found[int(position * len(found))].kill()
                    return
            time.sleep(0.1)

    def _fill_disk(self) -> None:
        filler = self._random.choice(self._testbed.caches).root / "filler"
        deadline = time.monotonic() + self._random.uniform(*_FAULT_SECONDS)
        with filler.open("xb") as file:
            # The file has no name, so the cache does not count it as its own.
            filler.unlink()
            while time.monotonic() < deadline:
                # Others may take some of the free space first.
                with suppress(OSError):
                    size = os.fstat(file.fileno()).st_size
                    os.posix_fallocate(file.fileno(), size, shutil.disk_usage(filler.parent).free)
                time.sleep(0.2)

    def _stop(self, *servers: Server, seconds: float | None = None) -> None:
        with ExitStack() as restart:
            for server in servers:
                server.stop()
                restart.callback(server.start)
            time.sleep(seconds or self._random.uniform(*_FAULT_SECONDS))

    def _spoil(self, link: Proxy, **attributes: object) -> None:
        vars(link).update(attributes)
        time.sleep(self._random.uniform(*_FAULT_SECONDS))
        link.mend()
