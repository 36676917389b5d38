"""Asking registries, OCI layouts and archives for images, through skopeo."""

import hashlib
import json
import math
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from agentenv_gym.errors import AgentEnvError, HostError, host_errors
from agentenv_gym.host import programs, waiting
from agentenv_gym.images.image import InvalidImage
from agentenv_gym.images.reference import InRegistry, OnDisk, Reference
from agentenv_gym.storage.local import eviction
from agentenv_gym.storage.stores import outages, registry
from agentenv_gym.storage.stores.outages import Unavailable
from agentenv_gym.storage.stores.registry import is_local

PLATFORM = "linux/amd64"

_INSPECT_SECONDS = 120.0
# skopeo has no time limit of its own on a download that stops.
_STALL_SECONDS, _PROGRESS_SECONDS = 120.0, 5.0

# What skopeo and buildah say is all that we have to tell whose fault a failure is.
_THIS_HOSTS = re.compile(r"no space left|no such host|x509:|too many open files", re.IGNORECASE)
_OUTAGE = re.compile(
    r"dial tcp|read tcp|write tcp|connection (reset|refused)|broken pipe|\bEOF\b|stream error|"
    r"GOAWAY|server closed|deadline exceeded|time-?out|too ?many ?requests|unavailable|"
    # When its first request fails, skopeo tries an obsolete one, and reports only on that.
    r"can't talk to a V1|"
    r"(status|code|HTTP|registry)\D{0,20}\b(408|429|5\d\d)\b",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"unauthorized|authentication required|denied|invalid username|\b40[13]\b")
_THE_IMAGES = re.compile(
    r"(manifest|name|blob) (unknown|invalid)|not found|\b404\b|did not match|does not match|"
    r"mismatch|unsupported|invalid (reference|repository)|no image found",
    re.IGNORECASE,
)
_ADDRESSES = re.compile(r"\w+://\S+")


def pin(
    reference: InRegistry, outage_seconds: float, timeout: float = _INSPECT_SECONDS
) -> tuple[InRegistry, dict[str, Any]]:
    """Resolve a tag for our platform, and return a reference by digest and its manifest."""
    text = _inspect(reference, [], outage_seconds, timeout)
    manifest = json.loads(text)
    if "manifests" in manifest:
        offered = {
            platform(x.get("platform", {})): x["digest"] for x in manifest["manifests"][::-1]
        }
        if PLATFORM not in offered:
            raise wrong_platform(reference, ", ".join(sorted(offered)))
        return pin(replace(reference, version=f"@{offered[PLATFORM]}"), outage_seconds, timeout)
    if "config" not in manifest:
        raise InvalidImage(
            f"cannot use the image {reference}: its format is older than Docker 1.10"
        )
    manifest["layers"] = manifest.get("layers") or []
    return replace(reference, version=f"@sha256:{hashlib.sha256(text).hexdigest()}"), manifest


def config(reference: Reference, outage_seconds: float = 0) -> bytes:
    """Return the image's configuration, whose digest is its id, or raise if it cannot run here."""
    text = _inspect(reference, ["--config"], outage_seconds, _INSPECT_SECONDS)
    if (found := platform(json.loads(text))) != PLATFORM:
        raise wrong_platform(reference, found)
    return text


def copy(reference: Reference, folder: Path, outage_seconds: float) -> None:
    """Download `manifest.json`, and each blob under its digest, which skopeo checks."""
    options = ["--quiet", *_plain_http(reference, "--src-tls-verify")]
    arguments = ["copy", *options, reference.address, f"dir:{folder}"]
    # An archive is unpacked elsewhere first, so only a download shows its progress in the folder.
    timeout = _STALL_SECONDS if isinstance(reference, InRegistry) else math.inf
    _run_patiently(reference, outage_seconds, lambda: _run(reference, arguments, timeout, folder))


def is_outage(message: str) -> bool:
    """Tell whether an error of skopeo's or buildah's says that a registry is down or throttles."""
    reason = _ADDRESSES.sub("", message)
    return bool(_OUTAGE.search(reason)) and not _THIS_HOSTS.search(reason)


def platform(fields: dict[str, Any]) -> str:
    return f"{fields.get('os') or 'linux'}/{fields.get('architecture') or 'amd64'}"


def wrong_platform(reference: Reference, found: str) -> InvalidImage:
    return InvalidImage(f"cannot use the image {reference}: it is for {found}, not {PLATFORM}")


def _inspect(
    reference: Reference, options: list[str], outage_seconds: float, timeout: float
) -> bytes:
    options = [*options, *_plain_http(reference, "--tls-verify")]
    arguments = ["inspect", "--raw", *options, reference.address]
    return _run_patiently(reference, outage_seconds, lambda: _run(reference, arguments, timeout))


def _plain_http(reference: Reference, option: str) -> list[str]:
    is_plain = isinstance(reference, InRegistry) and is_local(reference.host)
    return [f"{option}=false"] if is_plain else []


def _run_patiently(reference: Reference, outage_seconds: float, run: Callable[[], bytes]) -> bytes:
    if isinstance(reference, OnDisk):
        return run()

    def try_once() -> bytes:
        try:
            return run()
        except Unavailable as error:
            if outage_seconds:
                repository = registry.open_repository(reference.repository)
                error.retry_after = repository.pause_asked_for(reference.version[1:])
            raise

    return outages.wait_out(try_once, f"the registry {reference.host}", outage_seconds)


def _run(
    reference: Reference, arguments: list[str], timeout: float, folder: Path | None = None
) -> bytes:
    """Run skopeo once. It is given `timeout` seconds from when it last wrote to `folder`."""
    skopeo = programs.require("skopeo", f"fetch the image {reference}")
    argv = [skopeo, "--override-os=linux", "--override-arch=amd64", *arguments]
    with (
        host_errors(f"fetch the image {reference}"),
        waiting.reported(f"skopeo to fetch {reference}", after=300 if folder else 20),
        subprocess.Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as process,
    ):
        try:
            printed = _communicate(process, timeout, folder)
        finally:
            process.kill()
    if printed is None:
        raise Unavailable(f"cannot fetch the image {reference}: no answer in {timeout:g} s")
    if process.returncode < 0:
        raise HostError(f"cannot fetch the image {reference}: skopeo was ended by a signal")
    if process.returncode:
        raise _failure(reference, printed[1].decode(errors="replace"))
    return printed[0]


def _communicate(
    process: subprocess.Popen[bytes], timeout: float, folder: Path | None
) -> tuple[bytes, bytes] | None:
    """Return what a process has printed, or None if it makes no progress for `timeout` seconds."""
    size, deadline = 0, time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=min(timeout, _PROGRESS_SECONDS))
        if folder and (new_size := eviction.usage(folder)) != size:
            size, deadline = new_size, time.monotonic() + timeout
    return None


def _failure(reference: Reference, printed: str) -> AgentEnvError:
    """Return the error for what skopeo has said. A registry's image is blamed on evidence only."""
    reason = printed.strip().rpartition('msg="')[2].removesuffix('"').replace('\\"', '"')
    invalid, ours = (
        f"cannot use the image {reference}: {reason}",
        f"cannot fetch the image {reference}: {reason}",
    )
    if isinstance(reference, OnDisk):
        return HostError(ours) if _THIS_HOSTS.search(reason) else InvalidImage(invalid)
    # The image's name may hold any of the words that are looked for.
    words = _ADDRESSES.sub("", reason).replace(f"{reference.host}/{reference.name}", "")
    words = words.replace(f"manifest {reference.version[1:]} in", "")
    if is_outage(words):
        return Unavailable(ours)
    if _THIS_HOSTS.search(words):
        return HostError(ours)
    if _REFUSED.search(words):
        return InvalidImage(f"{invalid}. If the name is right, run: skopeo login {reference.host}")
    return InvalidImage(invalid) if _THE_IMAGES.search(words) else HostError(ours)
