"""Finding the Firecracker binary, and installing an official release."""

import functools
import hashlib
import http.client
import io
import logging
import re
import tarfile
import urllib.request
import zlib
from pathlib import Path

from agentenv_gym.errors import InvalidArgument, SetupError
from agentenv_gym.host import programs, progress
from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.local.cache import Cache

logger = logging.getLogger(__name__)

RELEASES = "https://github.com/firecracker-microvm/firecracker/releases"
# Before 1.17, vsock hangs after a plain pause and resume.
DEFAULT_VERSION = "1.17.0"
_OLDEST_VERSION = (1, 17)
# The SHA-256 of each release's archive for x86-64. A checksum from the same server as the archive
# would only show that the download is whole.
_PINNED_SHA256 = {
    "v1.17.0": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
    "v1.18.0": "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd",
}
_PROGRAMS = ("firecracker", "jailer")
_PURPOSE = "install Firecracker"


def locate(node: NodeSettings) -> Path | None:
    """Return the binary that the settings name, or else the one on PATH, or else our own."""
    if node.firecracker:
        return node.firecracker
    if on_path := programs.locate("firecracker"):
        return Path(on_path).absolute()
    installed = _installed(node)
    return installed if installed.exists() else None


def require(node: NodeSettings) -> Path:
    program = locate(node)
    if program is None:
        raise SetupError("cannot start a VM: firecracker is missing. Run: agentenv-gym setup")
    version(program)
    return program


@functools.cache
def version(program: Path) -> str:
    """Return the binary's version, or raise if it is too old."""
    text = programs.run([program, "--version"], "run Firecracker")
    found = re.search(r"Firecracker v((\d+)\.(\d+)\S*)", text)
    if not found:
        raise SetupError(f"{program} is not Firecracker: its version is {text.strip()!r}")
    if (int(found[2]), int(found[3])) < _OLDEST_VERSION:
        raise SetupError(f"Firecracker 1.17 or later is needed, and {program} is {found[1]}")
    return found[1]


def can_skip_sync(program: Path) -> bool:
    """Tell whether it knows `sync_snapshot_files`, which came late in the development of 1.17."""
    return version(program) != "1.17.0-dev"


@functools.cache
def snapshot_format(program: Path) -> str:
    return programs.run([program, "--snapshot-version"], "run Firecracker").split()[0]


def install(
    node: NodeSettings,
    release: str = DEFAULT_VERSION,
    sha256: str | None = None,
    releases_url: str = RELEASES,
) -> Path:
    """Download a release, and check it against `sha256`, or our pinned checksum, or its own."""
    if sha256 is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", sha256):
        raise InvalidArgument(f"a SHA-256 checksum has 64 hexadecimal digits, unlike {sha256!r}")
    tag = f"v{release.removeprefix('v')}"
    name = f"firecracker-{tag}-x86_64"
    url = f"{releases_url.rstrip('/')}/download/{tag}/{name}.tgz"
    with progress.working(f"Downloading Firecracker {tag}"):
        expected = sha256 or _PINNED_SHA256.get(tag) or _published_sha256(url)
        archive = _download(url)
    actual = hashlib.sha256(archive).hexdigest()
    if actual != expected.lower():
        raise SetupError(
            f"cannot {_PURPOSE}: the checksum of {url} is {actual}, not {expected}. If it is an "
            "archive of your own, pass its checksum as --firecracker-sha256."
        )
    target = _installed(node)
    with Cache(node.cache_dir).temporary_folder() as folder:
        for program in _PROGRAMS:
            member = f"release-{tag}-x86_64/{program}-{tag}-x86_64"
            (folder / program).write_bytes(_member(archive, member))
            (folder / program).chmod(0o755)
        version(folder / "firecracker")
        target.parent.mkdir(exist_ok=True)
        for program in _PROGRAMS:
            (folder / program).replace(target.with_name(program))
    version.cache_clear()
    snapshot_format.cache_clear()
    return target


def _installed(node: NodeSettings) -> Path:
    return node.cache_dir / "bin" / "firecracker"


def _published_sha256(url: str) -> str:
    logger.warning(
        "No checksum is pinned for %s, so the one beside it is trusted. To pin one, pass "
        "--firecracker-sha256.",
        url,
    )
    return _download(f"{url}.sha256.txt")[:64].decode(errors="replace")


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(
            f"cannot {_PURPOSE}: {url}: {error}. Choose another release with "
            "--firecracker-version, or name a binary in AGENTENV_FIRECRACKER."
        ) from error


def _member(archive: bytes, name: str) -> bytes:
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            file = tar.extractfile(name)
            if file is None:
                raise KeyError(name)
            return file.read()
    except (KeyError, EOFError, tarfile.TarError, zlib.error) as error:
        raise SetupError(f"cannot {_PURPOSE}: the archive holds no {name}") from error
