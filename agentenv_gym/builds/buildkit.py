"""Driving BuildKit, which runs in the Docker daemon of a builder's VM.

Once a Dockerfile has run there, the VM is as hostile as a policy's.
"""

import io
import json
import re
import secrets
import shlex
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from agentenv_gym.builds import context, instructions, modes, stubs
from agentenv_gym.builds.log import BuildFailed, BuildLog
from agentenv_gym.builds.source import Source
from agentenv_gym.builds.stubs import Stub
from agentenv_gym.errors import GuestError, SetupError
from agentenv_gym.guest.constants import image_device
from agentenv_gym.guest.parts import Part
from agentenv_gym.images.image import Startup
from agentenv_gym.sandbox.vm.client import GuestClient

_DATA = "/var/lib/docker"
_RESULT = "/result"
_BUILDX = "/usr/libexec/docker/cli-plugins/docker-buildx"
_START = """
await() { until "$@" >/dev/null 2>&1; do kill -0 $! || { cat /log; exit 1; }; sleep 0.2; done; }
# dockerd would give a containerd of its own only 15 s to start, which a busy host may miss.
printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]' >/containerd.toml
containerd --config /containerd.toml >>/log 2>&1 &
await test -S /run/containerd/containerd.sock
dockerd --containerd=/run/containerd/containerd.sock --storage-driver=overlay2 \\
    --bridge=none --iptables=false --ip6tables=false >>/log 2>&1 &
await test -S /var/run/docker.sock
await docker version
# This build leaves the programs in memory, and has BuildKit do what it does only once.
mkdir /warm-up; cd /warm-up; cp /usr/bin/busybox .
printf 'FROM scratch\\nCOPY busybox /\\nRUN ["/busybox", "true"]' >Dockerfile
docker buildx build --quiet --network=host .
"""
_SETUP_SECONDS = 600.0
_MAX_CONFIG_BYTES = 64 << 20
_MAX_LAYERS = 500
_DENIED = re.compile(r'source "docker-image://([^"]+)" denied by policy')


class MissingBase(Exception):
    """BuildKit needs an image that the VM has no stub for. It has run no instruction."""

    def __init__(self, name: str) -> None:
        self.name = name


class _RootFs(BaseModel):
    diff_ids: list[str] | None = Field(default=None, max_length=_MAX_LAYERS)


class _Config(BaseModel):
    """The part of an OCI image's configuration that we use."""

    config: dict[str, Any] | None = None
    rootfs: _RootFs


class BuildKit:
    """The builder in one awake VM."""

    def __init__(self, guest: GuestClient) -> None:
        self._guest = guest

    def start(self) -> None:
        self._set_up(_START)

    def add_base(self, stub: Stub, drive: int) -> None:
        """Load a stub, and lay the image on one of the VM's drives over its top layer."""
        device = image_device(drive)
        self._guest.write_file("/stub.tar", stub.archive)
        self._set_up(
            f"docker load -qi /stub.tar\n"
            f"mknod /dev/{device} b $(tr : ' ' </sys/block/{device}/dev)\n"
            f"mount -t erofs -o ro /dev/{device} {_folder_of(stub.chain_id)}"
        )

    def build(
        self,
        source: Source,
        only: Collection[Path] | None,
        bases: Mapping[str, Stub],
        seconds: float,
        show: Callable[[str], None],
    ) -> None:
        """Build a Dockerfile from its context, or from `only` some paths in it."""
        # BuildKit would take a file at the path of an earlier build's for the same by its time.
        folder, log = f"/build/{secrets.token_hex(8)}", BuildLog(show)
        options = [*self._send(source, only, folder), f"--target={source.target}"]
        options += (f"--build-arg={name}={value}" for name, value in source.args.items())
        self._guest.write_file(f"{folder}/policy.json", _policy(bases))
        # The VM's network is the build's, and BuildKit calls it the host's.
        command = [_BUILDX, "build", "--progress=plain", "--network=host", "--provenance=false"]
        command += [f"--iidfile={_RESULT}", *options]
        script = (
            f"cd {folder}; EXPERIMENTAL_BUILDKIT_SOURCE_POLICY=policy.json {shlex.join(command)}"
        )
        process = self._guest.start(f"{script} context && rm -rf {folder}")
        deadline = time.monotonic() + seconds
        try:
            for data in process.output(deadline):
                log.add(data)
            exit_code = process.wait(deadline)
        except TimeoutError:
            raise log.timed_out(seconds) from None
        if exit_code and (denied := _DENIED.search(log.tail)):
            raise MissingBase(denied[1])
        if exit_code:
            raise log.failed(self._guest.counters())

    def result(self) -> tuple[dict[str, Any], list[str]]:
        """Return the `config` table of the image that was built last, and its layers' chain ids."""
        name = self._guest.read_file(_RESULT, 100).decode(errors="replace").replace(":", "/")
        text = self._guest.read_file(
            f"{_DATA}/image/overlay2/imagedb/content/{name}", _MAX_CONFIG_BYTES
        )
        try:
            image = _Config.model_validate_json(text)
            Startup.of(image.config or {})
        except (AttributeError, TypeError, ValidationError) as error:
            raise GuestError(f"the builder made a malformed image: {error}") from None
        return image.config or {}, stubs.chain_ids(image.rootfs.diff_ids or [])

    def layer(self, chain_id: str, max_bytes: int, seconds: float) -> io.BufferedReader:
        """Return a tar archive of the folder in which overlayfs has a layer's changes."""
        tar = "tar -c --format=pax --numeric-owner --sparse --xattrs '--xattrs-include=*'"
        process = self._guest.start(f"{tar} -C {_folder_of(chain_id)} . 2>/dev/null")
        deadline = time.monotonic() + seconds

        def pieces() -> Iterator[bytes]:
            size = 0
            for data in process.output(deadline):
                if (size := size + len(data)) > max_bytes:
                    raise BuildFailed("a layer is larger than the setting build_disk_mib")
                yield data
            if exit_code := process.wait(deadline):
                raise BuildFailed(f"a layer cannot be read: tar exited with {exit_code}")

        return io.BufferedReader(_Stream(pieces()))

    def _send(self, source: Source, only: Collection[Path] | None, folder: str) -> list[str]:
        """Write the Dockerfile and its contexts, and return the options that name them."""
        text, found = instructions.split(source.text)
        contexts = {"": "context"}
        for instruction, mode in map(modes.rewritten, found):
            text += instruction.before + instruction.head + instruction.documents
            contexts.setdefault(mode, modes.context_name(mode))
        self._guest.write_file(f"{folder}/Dockerfile", text.encode(errors="surrogateescape"))
        for mode, name in contexts.items():
            self._guest.write_tree(f"{folder}/{name}", [Part("", stat.S_IFDIR | 0o755)])
            self._guest.upload(f"{folder}/{name}", context.parts(source, only, mode))
        further = (f"--build-context={name}={name}" for mode, name in contexts.items() if mode)
        return ["--file=Dockerfile", *further]

    def _set_up(self, script: str) -> None:
        result = self._guest.run_process(f"set -e\n{script}".encode(), _SETUP_SECONDS, 4000)
        if result.exit_code:
            raise SetupError(f"the builder did not start: {result.output}")


class _Stream(io.RawIOBase):
    """A file that reads from an iterator of bytes."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _folder_of(chain_id: str) -> str:
    """Return shell words for the folder with a layer's files."""
    record = shlex.quote(f"{_DATA}/image/overlay2/layerdb/sha256/{chain_id}/cache-id")
    return f"{_DATA}/overlay2/$(cat {record})/diff"


def _policy(bases: Mapping[str, Stub]) -> bytes:
    """Return rules that give BuildKit a stub for each base, and keep it from pulling any other."""

    def rule(action: str, pattern: str, **more: object) -> dict[str, object]:
        selector = {"identifier": f"^docker-image://{pattern}$", "match_type": "REGEX"}
        return {"action": action, "selector": selector, **more}

    rules = [rule("DENY", ".*")]
    for name, stub in bases.items():
        updates = {"identifier": f"docker-image://{stub.name}"}
        rules.append(rule("ALLOW", f"{re.escape(stub.name)}(@.*)?"))
        rules.append(rule("CONVERT", re.escape(name), updates=updates))
    return json.dumps({"rules": rules}).encode()
