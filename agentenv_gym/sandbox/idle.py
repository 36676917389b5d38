"""The process's caretaker, which pauses and suspends the sandboxes that nobody is using."""

import logging
import math
import os
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass

import psutil

from agentenv_gym.errors import AgentEnvError, GuestError, InvalidState
from agentenv_gym.guest import protocol as wire
from agentenv_gym.host import cpu, memory, metrics
from agentenv_gym.sandbox import admission, ledger, usage
from agentenv_gym.sandbox.residence import Residence

logger = logging.getLogger(__name__)

LONGEST_SLEEP_SECONDS = 600.0
"""A process that sleeps for longer is taken to be waiting, and not working."""

_TICK_SECONDS = 0.1
_CHORE_SECONDS = 0.05
_AT_REST = ("paused", "standby")
_REPORT_SECONDS = 1.0
_BUSY_SHARE, _CPU_GRAIN_SECONDS = 0.05, 0.02
_MAX_LOOK_SECONDS = 5.0
_RETRY_SECONDS = 10.0
# A guest reports the memory that it has freed two seconds later, and then in rounds.
_LARGE_BYTES, _FALL_BYTES, _REPORTING_SECONDS = 96 << 20, 2 << 20, 2.5


@dataclass
class _Spell:
    """One stretch of time in which a sandbox is not used."""

    since: float
    next_look: float
    is_tended: bool = False
    not_before: float = 0.0
    looked_at: float | None = None
    cpu_seconds: float = 0.0
    private_bytes: float = math.inf


class _Caretaker:
    def __init__(self) -> None:
        self._spells: weakref.WeakKeyDictionary[Residence, _Spell] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._is_running = False
        self._reported = time.monotonic()
        self._chore: threading.Thread | None = None

    def watch(self, residence: Residence) -> None:
        with self._lock:
            self._spells[residence] = _new_spell(residence)
            if not self._is_running:
                threading.Thread(target=self._run, name="agentenv-idle", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while self._tick():
            time.sleep(_TICK_SECONDS)

    def _tick(self) -> bool:
        with self._lock:
            residents = [each for each in list(self._spells) if not each.is_closed]
            self._is_running = bool(residents)
        nodes = {each.entry.folder: each.settings for each in residents}
        evicted = {name for folder in nodes for name in ledger.take_evictions(folder)}
        now = time.monotonic()
        for residence in residents:
            self._consider(residence, now, residence.entry.name in evicted)
        self._start_a_chore(residents, now)
        if now - self._reported > _REPORT_SECONDS:
            elapsed, self._reported = min(now - self._reported, 5 * _REPORT_SECONDS), now
            vcpus = sum(each.machine.shape.vcpus for each in residents if not each.entry.is_spare)
            metrics.count(usage.ALLOCATED_CPU, vcpus * elapsed)
            for folder, settings in nodes.items():
                usage.publish(folder)
                admission.relieve(settings)
        return bool(residents)

    def _start_a_chore(self, residents: list[Residence], now: float) -> None:
        if self._chore and self._chore.is_alive():
            return
        waiting = (x for x in residents if x.chore and x.is_idle_since(now - _CHORE_SECONDS))
        first = next(waiting, None)
        if first and cpu.has_idle_cpu() and admission.has_room_to_spare(first.settings):
            self._chore = threading.Thread(target=first.chore, name="agentenv-chore", daemon=True)
            first.chore = None
            with suppress(RuntimeError):
                self._chore.start()

    def _consider(self, residence: Residence, now: float, is_evicted: bool) -> None:
        spell = self._spells[residence]
        if spell.is_tended or residence.tier == "suspended":
            return
        if spell.since != residence.last_used:
            spell = self._spells[residence] = _new_spell(residence)
        limit = residence.settings.suspend_after or math.inf
        due = spell.since + limit if residence.tier in _AT_REST else spell.next_look
        if (is_evicted or now >= due) and now >= spell.not_before:
            spell.is_tended = True
            # A guest may be slow to answer, and must not hold up the care of the others.
            with suppress(RuntimeError):
                arguments = residence, spell, is_evicted
                threading.Thread(target=_tend, args=arguments, daemon=True).start()


def watch(residence: Residence) -> None:
    _caretakers.setdefault(os.getpid(), _Caretaker()).watch(residence)


_caretakers: dict[int, _Caretaker] = {}


def _new_spell(residence: Residence) -> _Spell:
    return _Spell(residence.last_used, residence.last_used + _patience(residence) / 2)


def _patience(residence: Residence) -> float:
    settings = residence.settings
    return min(settings.pause_after or math.inf, settings.suspend_after or math.inf)


def _tend(residence: Residence, spell: _Spell, is_evicted: bool) -> None:
    if not residence.lock.acquire(blocking=False):
        spell.not_before, spell.is_tended = time.monotonic() + 5 * _TICK_SECONDS, False
        return
    try:
        if residence.last_used == spell.since:
            _move_down(residence, spell, is_evicted)
    except (GuestError, InvalidState):
        # The next call will report it.
        spell.not_before = math.inf
    except (AgentEnvError, psutil.Error) as error:
        logger.warning("An idle VM could not be put to rest: %s", error)
        spell.not_before = time.monotonic() + _RETRY_SECONDS
    finally:
        residence.lock.release()
        spell.is_tended = False


def _move_down(residence: Residence, spell: _Spell, is_evicted: bool) -> None:
    if residence.tier == "standby":
        residence.close()
    elif is_evicted or residence.tier == "paused":
        residence.suspend()
    elif residence.tier == "running" and _has_settled(residence, spell):
        if residence.settings.pause_after == _patience(residence):
            residence.pause()
        else:
            residence.suspend()


def _has_settled(residence: Residence, spell: _Spell) -> bool:
    """Look at a running VM. Tell whether it has no work, and no more memory to give back."""
    machine, now = residence.machine, time.monotonic()
    if machine.vmm.has_exited():
        raise InvalidState("the VM has ended")
    cpu_seconds = sum(psutil.Process(machine.vmm.pid).cpu_times()[:2])
    used, spell.cpu_seconds = cpu_seconds - spell.cpu_seconds, cpu_seconds
    looked_at, spell.looked_at = spell.looked_at, now
    # The longer a VM has been at work, the less often it is disturbed.
    pause = max(_patience(residence) / 2, min((now - spell.since) / 4, _MAX_LOOK_SECONDS))
    spell.next_look = max(now + min(pause, _MAX_LOOK_SECONDS), spell.since + _patience(residence))
    if looked_at is None or used > _BUSY_SHARE * (now - looked_at) + _CPU_GRAIN_SECONDS:
        return False
    if machine.call(wire.Rest(LONGEST_SLEEP_SECONDS), wire.Activity).is_working:
        spell.cpu_seconds = sum(psutil.Process(machine.vmm.pid).cpu_times()[:2])
        return False
    before, spell.private_bytes = spell.private_bytes, memory.private_bytes(machine.vmm.pid)
    spell.next_look = time.monotonic() + _REPORTING_SECONDS
    return spell.private_bytes < _LARGE_BYTES or before - spell.private_bytes < _FALL_BYTES
