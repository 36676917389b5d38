"""Reading ranges of a registry's blobs, which skopeo cannot do. It uses Docker's logins."""

import functools
import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import requests

from agentenv_gym.errors import HostError
from agentenv_gym.storage.stores import logins, outages
from agentenv_gym.storage.stores.interface import RANGE_TIMEOUT_SECONDS
from agentenv_gym.storage.stores.logins import HUB, HUB_API
from agentenv_gym.storage.stores.outages import Unavailable

SCHEME = "docker://"

_BROKEN_CONNECTIONS = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)
# requests quotes the address that it failed on, whose query may hold a signature.
_QUERY = re.compile(r"\?\S+")


def is_local(host: str) -> bool:
    """Tell whether a registry is on loopback. Like Docker, we use plain HTTP only for those."""
    name = urlsplit(f"//{host}").hostname or ""
    # A host name, as opposed to an IP address, raises ValueError.
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def open_repository(location: str) -> "Blobs":
    return _open(location, os.getpid())


class Blobs:
    """An HTTP client that reads ranges of the blobs in `docker://host/repository`."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._host, _, self._name = location.removeprefix(SCHEME).partition("/")
        scheme = "http" if is_local(self._host) else "https"
        self._url = f"{scheme}://{HUB_API if self._host == HUB else self._host}/v2/{self._name}"
        self._session = _SessionWithoutNetrc()
        self._authorization: dict[str, str] = {}

    def get(self, digest: str, offset: int, count: int, outage_seconds: float = 0) -> bytes | None:
        """Return a range of the blob with this digest, or None if there is none."""
        request = functools.partial(self._get, digest, offset, count)
        return outages.wait_out(request, f"the registry {self._host}", outage_seconds)

    def pause_asked_for(self, version: str) -> float:
        """Return the Retry-After that a request for a tag or a digest gets, which skopeo hides."""
        try:
            with self._errors(), self._authorized("HEAD", f"manifests/{version}", {}) as reply:
                self._check(reply)
        except HostError as error:
            return error.retry_after if isinstance(error, Unavailable) else 0.0
        return 0.0

    def _get(self, digest: str, offset: int, count: int) -> bytes | None:
        span = {"Range": f"bytes={offset}-{offset + count - 1}"}
        with self._errors(), self._authorized("GET", f"blobs/{digest}", span) as reply:
            if reply.status_code == requests.codes.partial_content:
                return reply.content
            if reply.status_code == requests.codes.not_found:
                return None
            self._check(reply)
        raise HostError(
            f"cannot read {self._location}: it does not serve ranges "
            f"(it answered with status {reply.status_code}, not 206)"
        )

    def _authorized(self, method: str, path: str, headers: dict[str, str]) -> requests.Response:
        """Make a request. If the registry asks for it, log in and make the request again."""
        url = f"{self._url}/{path}"
        reply = self._request(method, url, headers=headers | self._authorization)
        if reply.status_code != requests.codes.unauthorized:
            return reply
        reply.close()
        self._authorization = self._log_in(reply.headers.get("WWW-Authenticate", ""))
        return self._request(method, url, headers=headers | self._authorization)

    def _log_in(self, challenge: str) -> dict[str, str]:
        """Return the header that answers a challenge."""
        login = logins.find(self._host, self._name)
        basic = {"Authorization": f"Basic {login.basic}"} if login.basic else {}
        if not challenge.lower().startswith("bearer"):
            return basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        wanted = {"service": fields.get("service", ""), "scope": f"repository:{self._name}:pull"}
        if login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            form = wanted | grant | {"client_id": "agentenv-gym"}
            reply = self._request("POST", fields["realm"], data=form)
        else:
            reply = self._request("GET", fields["realm"], params=wanted, headers=basic)
        with reply:
            self._check(reply)
            token = reply.json().get("token") or reply.json()["access_token"]
        return {"Authorization": f"Bearer {token}"}

    def _request(self, method: str, url: str, **options: Any) -> requests.Response:
        return self._session.request(
            method, url, timeout=RANGE_TIMEOUT_SECONDS, stream=True, **options
        )

    def _check(self, reply: requests.Response) -> None:
        message = f"cannot read {self._location}: it answered with status {reply.status_code}"
        if outages.is_transient(reply.status_code):
            raise Unavailable(message, outages.retry_after(reply.headers))
        if reply.status_code in (requests.codes.unauthorized, requests.codes.forbidden):
            raise HostError(f"{message}. On every node, run: skopeo login {self._host}")
        if not reply.ok:
            raise HostError(message)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError) as error:
            message = f"cannot read {self._location}: {_QUERY.sub('', repr(error))}"
            is_broken = isinstance(error, _BROKEN_CONNECTIONS)
            raise (outages.of_connection if is_broken else HostError)(message) from error


class _SessionWithoutNetrc(requests.Session):
    """A session that takes proxies and certificates from the environment, but no logins.

    requests would put a login from ~/.netrc in the place of our own header, also after a redirect.
    """

    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request

    def rebuild_auth(self, request: requests.PreparedRequest, response: requests.Response) -> None:
        if self.should_strip_auth(response.request.url, request.url):  # type: ignore[no-untyped-call]
            request.headers.pop("Authorization", None)


@functools.cache
def _open(location: str, pid: int) -> Blobs:
    return Blobs(location)
