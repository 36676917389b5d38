"""Leases: locks with an expiry time, for processes that share nothing but a store.

A lease is an object that its holder rewrites every few seconds, so it expires if the holder dies.
If two processes each write their lease and then look for the other's, at least one finds it.

Nobody can renew a lease while the store is down. So one that protects data is honoured for
`outage_timeout` longer than one that only makes others wait.
"""

import io
import logging
import random
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

from agentenv_gym.errors import HostError
from agentenv_gym.host import threads, waiting
from agentenv_gym.storage.stores.interface import Store
from agentenv_gym.storage.stores.patient import PatientStore

logger = logging.getLogger(__name__)

LIFE_SECONDS = 30.0

_RENEWALS_PER_LIFE = 6
# The holder treats its lease as lost after this fraction of its life, well before others do.
_TRUSTED_FRACTION = 2 / 3


class Lapsed(HostError):
    """A lease was not renewed in time, so others may have taken its holder for dead."""


class Lease:
    """An object in a store that shows that its holder is alive, with `note` as its contents.

    It is written when the `with` block begins, renewed by a thread, and deleted at the end.
    """

    def __init__(
        self, store: PatientStore, kind: str, note: bytes = b"", subject: str = ""
    ) -> None:
        self.key = f"leases/{kind}/{subject}{secrets.token_hex(8)}"
        self._store, self._note = store, note
        self._released = threading.Event()
        self._writing = threading.Lock()
        self._renewed = time.monotonic()
        self._has_lapsed = False

    def __enter__(self) -> Self:
        self._store.wait_out(self._renew)
        self._has_lapsed = False
        threads.repeat("lease", self._renew_if_held, lambda: self._released.wait(renewal_seconds()))
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        with self._writing:
            try:
                self._store.direct.delete(self.key)
            except HostError as error:
                logger.debug("Cannot delete the lease %s, which will expire: %s", self.key, error)

    def check(self) -> None:
        """Raise if others may have seen this lease as expired at any time."""
        if self._has_lapsed or self._is_overdue():
            raise Lapsed(f"the store was out of reach for too long to renew {self.key}: try again")

    @property
    def guarded_store(self) -> Store:
        """The store, for requests that are safe only under this lease. Each try checks it first."""
        return replace(self._store, before_each_try=self.check)

    def revive(self) -> None:
        """Write the lease now if an outage has been so long that it protects nothing any more."""
        trusted = LIFE_SECONDS * _TRUSTED_FRACTION + self._store.outage_seconds
        if time.monotonic() - self._renewed > trusted:
            self._store.wait_out(self._renew)

    def now(self) -> float:
        """Return a recent time on the store's clock, which leases are measured by."""
        own = self._store.stat(self.key)
        if own is None:
            raise HostError(f"the store has lost a lease ({self.key}): try again")
        return own.modified

    def others(self, kind: str, grace: float = 0.0) -> list[str]:
        """Return the keys of the other leases of a kind that were live `grace` seconds ago."""
        now = self.now() - grace
        found = self._store.list(f"leases/{kind}/")
        return [x.key for x in found if x.key != self.key and is_live(x.modified, now)]

    def _renew_if_held(self) -> bool:
        with self._writing:
            if self._released.is_set():
                return False
            try:
                self._renew()
            except HostError as error:
                logger.info("Cannot renew the lease %s, will retry: %s", self.key, error)
        return True

    def _renew(self) -> None:
        started = time.monotonic()
        self._store.direct.put(self.key, io.BytesIO(self._note))
        self._has_lapsed |= self._is_overdue()
        self._renewed = started

    def _is_overdue(self) -> bool:
        return time.monotonic() - self._renewed > LIFE_SECONDS * _TRUSTED_FRACTION


def renewal_seconds() -> float:
    return LIFE_SECONDS / _RENEWALS_PER_LIFE


def is_live(modified: float, now: float) -> bool:
    return modified > now - LIFE_SECONDS


@contextmanager
def exclusive(store: PatientStore, kind: str, subject: str, what: str) -> Iterator[None]:
    """Hold a lock on `subject` among all processes that share the store.

    `what` names the work of another holder, for the log.
    """
    with ExitStack() as held:
        with waiting.reported(what):
            while True:
                lease = held.enter_context(Lease(store, kind, subject=f"{subject}-"))
                if not any(f"/{subject}-" in key for key in lease.others(kind)):
                    break
                held.close()
                time.sleep(random.SystemRandom().uniform(0.2, 2.0))
        yield
