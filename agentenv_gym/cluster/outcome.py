"""How a call, and its result or its exception, cross between processes."""

from dataclasses import dataclass
from typing import Any

import cloudpickle

from agentenv_gym.errors import InvalidArgument, InvalidState

LONG_CALL_SECONDS = 600.0
"""A wait for an actor is logged after this long. A build or a grader often takes minutes."""


@dataclass(frozen=True)
class Outcome:
    """What a call returned or raised. Ray would wrap an exception in a class of its own."""

    value: Any = None
    error: Exception | None = None

    @staticmethod
    def unpickled(data: bytes, sender: str) -> "Outcome":
        """Read what `pickled` returned. If this process cannot, the outcome is an error."""
        try:
            outcome: Outcome = cloudpickle.loads(data)
        except Exception as error:
            failure = InvalidState(
                f"{sender} sent back a value that cannot be unpickled here: {error!r}. Keep such "
                "values out of `info`, observations and results."
            )
            failure.__cause__ = error
            return Outcome(error=failure)
        return outcome

    def get(self) -> Any:
        if self.error:
            raise self.error
        return self.value

    def pickled(self, sender: str) -> bytes:
        """Return this as bytes. If it cannot make the trip, they hold an error that says so."""
        try:
            data: bytes = cloudpickle.dumps(self)
            if self.error:
                # An exception with arguments of its own pickles, and then fails to load.
                cloudpickle.loads(data)
        except Exception as error:
            what = repr(self.error) if self.error else "a result"
            failure = InvalidState(f"{sender} cannot send back {what}: {error}")
            data = cloudpickle.dumps(Outcome(error=failure))
        return data


def for_an_actor(value: object, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InvalidArgument(f"{what} cannot be pickled for a Ray actor: {error}") from error
