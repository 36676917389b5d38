"""A VM's way out: a namespace, a tap and egress rules of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.settings import Settings


class Link:
    """The host's end of one VM's network device."""

    def fault(self) -> HostError | None:
        """Return why the link has stopped working, if it has."""
        return None


@contextmanager
def attach(settings: Settings) -> Iterator[Link]:
    """Make a link that reaches what `settings.network` allows."""
    raise SetupError("networking is not supported by this release")
    yield Link()
