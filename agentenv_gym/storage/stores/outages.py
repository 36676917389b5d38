"""Waiting out the outages of stores and registries, for as long as `outage_timeout` allows."""

import email.utils
import logging
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import tenacity

from agentenv_gym.errors import HostError
from agentenv_gym.host import metrics, waiting

logger = logging.getLogger(__name__)

T = TypeVar("T")

WAITS, WAIT_SECONDS = "outage_waits", "outage_wait_seconds"
"""The names under which requests that had to wait, and the time that they waited, are counted."""

_BACKOFF = tenacity.wait_random_exponential(multiplier=0.25, min=0.1, max=5)


class Unavailable(HostError):
    """A service is down or throttles us. The request may work if it is repeated later.

    Attributes:
        retry_after: For how many seconds the service has asked to be left alone.
    """

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def is_transient(status: int) -> bool:
    """Tell whether an HTTP status says that the same request may work later."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


def retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a reply's Retry-After asks for, which it may give as a date."""
    text = headers.get("retry-after", "").strip()
    if text.isdecimal():
        return float(text)
    date = email.utils.parsedate_tz(text)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0


def of_connection(message: str) -> HostError:
    """Return the error for a connection that failed. Only a bad certificate is sure to last."""
    return (HostError if "CERTIFICATE_VERIFY_FAILED" in message else Unavailable)(message)


def wait_out(request: Callable[[], T], service: str, seconds: float) -> T:
    """Call `request` until it stops raising `Unavailable`, for `seconds` from its first failure."""
    outage = _Outage(service, seconds)
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        after=outage.note_failure,
        wait=outage.next_pause,
        stop=outage.is_too_long,
        before_sleep=outage.announce,
        retry_error_callback=outage.give_up,
    )
    try:
        return retrying(request)
    finally:
        outage.count_time()


class _Outage:
    """The failures of one request. Its methods are tenacity's hooks."""

    def __init__(self, service: str, seconds: float) -> None:
        self._service, self._seconds = service, seconds
        self._began = self._counted_until = 0.0
        self._error: Unavailable

    def note_failure(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, Unavailable)
        self._error = error
        if not self._began:
            self._began = self._counted_until = time.monotonic()
            metrics.count(WAITS)
        self.count_time()

    def next_pause(self, state: tenacity.RetryCallState) -> float:
        return max(self._error.retry_after, min(_BACKOFF(state), self._seconds_left()))

    def is_too_long(self, state: tenacity.RetryCallState) -> bool:
        return self._seconds_left() <= self._error.retry_after

    def announce(self, state: tenacity.RetryCallState) -> None:
        if waiting.is_time_to_warn(self._service):
            left = self._seconds_left()
            logger.warning("Waiting up to %.0f s for %s: %s", left, self._service, self._error)

    def give_up(self, state: tenacity.RetryCallState) -> None:
        asked = self._error.retry_after
        reason = f"It asks for a pause of {asked:.0f} s, and" if asked else "It was given up, since"
        advice = f". {reason} outage_timeout is {self._seconds:g} s." if self._seconds else ""
        raise HostError(f"{str(self._error).removesuffix('.')}{advice}") from self._error

    def count_time(self) -> None:
        if self._began:
            before, self._counted_until = self._counted_until, time.monotonic()
            metrics.count(WAIT_SECONDS, self._counted_until - before)

    def _seconds_left(self) -> float:
        return self._began + self._seconds - time.monotonic()
