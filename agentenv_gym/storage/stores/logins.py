"""Finding the login for a repository, where `docker login` or `skopeo login` has saved it."""

import base64
import json
import logging
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

HUB, HUB_API = "docker.io", "registry-1.docker.io"
LOGIN_VARIABLES = ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE")

_HUB_NAMES = (HUB_API, "index.docker.io")
# A credential helper gives this user name with an identity token.
_TOKEN_USER = "<token>"
_HELPER_SECONDS = 30


@dataclass(frozen=True)
class Login:
    """What a registry's token server takes as proof of who we are. Both may be empty."""

    basic: str = field(default="", repr=False)
    """`user:password` in base 64."""
    identity_token: str = field(default="", repr=False)
    """An OAuth 2 refresh token, which takes the place of a password."""


def find(host: str, repository: str) -> Login:
    """Return the login from the first file that has one, in the order that skopeo reads them."""
    for path in _files():
        try:
            if login := _login_in(json.loads(path.read_bytes()), host, repository):
                return login
        except (OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            # Most of these files do not exist. One may also be malformed, or its helper may fail.
            logger.debug("No login for %s from %s: %s", host, path, error)
    return Login()


def _login_in(config: dict[str, Any], host: str, repository: str) -> Login | None:
    entries = config.get("auths", {})
    # A login for a namespace beats one for the whole host.
    keys = [key for key in entries if f"{host}/{repository}/".startswith(f"{_scope(key)}/")]
    keys.sort(key=lambda key: len(_scope(key)), reverse=True)
    server = next(iter(keys), host)
    if helper := config.get("credHelpers", {}).get(host):
        return _ask_helper(helper, server)
    for entry in (entries[key] for key in keys):
        if entry.get("auth") or entry.get("identitytoken"):
            return Login(entry.get("auth", ""), entry.get("identitytoken", ""))
    return _ask_helper(config["credsStore"], server) if config.get("credsStore") else None


def _scope(key: str) -> str:
    """Return the host or the namespace that a login is for. One saved as a URL is for its host."""
    _, is_url, address = key.rpartition("://")
    host, slash, namespace = address.removesuffix("/").partition("/")
    host = HUB if host in _HUB_NAMES else host
    return host if is_url else host + slash + namespace


def _files() -> Iterator[Path]:
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        yield Path(named)
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime, "containers/auth.json")
    yield Path(f"/run/containers/{os.getuid()}/auth.json")
    yield Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json")
    yield Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")


def _ask_helper(helper: str, server: str) -> Login:
    argv = [f"docker-credential-{helper}", "get"]
    answer = subprocess.check_output(argv, input=server, text=True, timeout=_HELPER_SECONDS)
    found = json.loads(answer)
    if found["Username"] == _TOKEN_USER:
        return Login(identity_token=found["Secret"])
    return Login(base64.b64encode(f"{found['Username']}:{found['Secret']}".encode()).decode())
