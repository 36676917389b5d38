"""The run's images and tasks, and the scripts of its episodes with their right results.

Each image holds more random data than a node's cache keeps, so steps and graders keep reading from
the store and the registry. An episode's reward depends on every step that it has taken.
"""

import hashlib
import io
import json
import random
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from agentenv_gym.bench.services.servers import RegistryServer
from agentenv_gym.images import overlaybd
from agentenv_gym.images.convert import Converter
from agentenv_gym.storage.formats import zfile

FILES, _FILE_BYTES = 1024, 128 << 10

_IN_THE_STORE, _IN_THE_REGISTRY = "converted", "overlaybd"
TASKS = {
    f"{image}-{mode}": (image, mode)
    for image in (_IN_THE_STORE, _IN_THE_REGISTRY)
    for mode in ("separate", "shared")
}

_CONFIG = """
artifacts = ["/app"]
[environment]
docker_image = "{image}"
workdir = "/app"
network_mode = "no-network"
[verifier]
environment_mode = "{mode}"
"""
# Like many real graders it has a time limit of its own, which an outage would make it miss.
# Then, or if it cannot read the file, it gives minus the exit code, so that the report says why.
_GRADER = """#!/bin/sh
read -r file claimed </app/answer
found=$(timeout 5 md5sum /data/$file)
reward=$((-$?))
if [ "$found" = "$claimed  /data/$file" ]; then
    reward=$((0x$(md5sum </app/trail | cut -c1-3) + 1))
fi
echo $reward >/logs/verifier/reward.txt
"""
_TYPES = "application/vnd.oci.image"


@dataclass(frozen=True)
class State:
    """What an episode should hold. Each step adds a word to its trail, in memory and on disk."""

    task: str
    trail: str = ""

    def step(self, generator: random.Random) -> tuple[str, str, Self]:
        """Return a script, what it should print, and the state after it."""
        word, file = f"{generator.getrandbits(32):x},", generator.randrange(FILES)
        script = f"t=${{t}}{word}; printf {word} >>trail; echo $t $(cat trail); md5sum /data/{file}"
        trail = self.trail + word
        printed = f"{trail} {trail}\n{_md5(self._data(file))}  /data/{file}\n"
        return script, printed, replace(self, trail=trail)

    def answer(self, generator: random.Random) -> tuple[str, float]:
        """Return a script that writes an answer, which may be wrong, and the reward for that."""
        file, is_right = generator.randrange(FILES), generator.random() < 0.75
        claimed = _md5(self._data(file) if is_right else b"")
        reward = int(_md5(self.trail.encode())[:3], 16) + 1
        return f"echo {file} {claimed} >answer", reward * is_right

    def _data(self, file: int) -> bytes:
        return _data(TASKS[self.task][0], file)


def write_tasks(folder: Path, registry_address: str) -> None:
    for name, (image, mode) in TASKS.items():
        (folder / name / "tests").mkdir(parents=True)
        config = _CONFIG.format(image=f"{registry_address}/{image}", mode=mode)
        (folder / name / "task.toml").write_text(config)
        (folder / name / "instruction.md").write_text("Write a file's number and MD5 to answer.")
        (folder / name / "tests/test.sh").write_text(_GRADER)


def push_images(registry: RegistryServer, work: Path) -> None:
    """Publish an image that is converted into the store, and one that is read in the registry."""
    for name in _IN_THE_STORE, _IN_THE_REGISTRY:
        (folder := work / name).mkdir()
        layers = [archive := _add_blob(folder, "layer.v1.tar", _archive(name))]
        if name == _IN_THE_REGISTRY:
            layers = _as_overlaybd(folder, archive["digest"])
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        config = {"os": "linux", "architecture": "amd64", "config": {}, "rootfs": rootfs}
        described = _add_blob(folder, "config.v1+json", json.dumps(config).encode())
        manifest = {"schemaVersion": 2, "config": described, "layers": layers}
        (folder / "manifest.json").write_text(json.dumps(manifest))
        registry.push(f"dir:{folder}", name)


def _archive(image: str) -> bytes:
    """Return a layer with the image's data. It has no programs, so the guest's busybox is used."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for file in range(FILES):
            member = tarfile.TarInfo(f"data/{file}")
            member.size = _FILE_BYTES
            tar.addfile(member, io.BytesIO(_data(image, file)))
    return archive.getvalue()


def _as_overlaybd(folder: Path, digest: str) -> list[dict[str, Any]]:
    """Convert a layer of files into OverlayBD's layers, and return their descriptors."""
    (converted := folder / "converted").mkdir()
    converter = Converter(folder.name, converted)
    converter.add(folder / digest.removeprefix("sha256:"), digest)
    layers = []
    for name in converter.finish({}).layers:
        packed = io.BytesIO()
        with (converted / name).open("rb") as plain:
            zfile.write(plain, packed)
        layer = _add_blob(folder, "layer.v1.tar", packed.getvalue())
        layers.append(layer | {"annotations": {overlaybd.MARK: layer["digest"]}})
    return layers


def _add_blob(folder: Path, kind: str, data: bytes) -> dict[str, Any]:
    name = hashlib.sha256(data).hexdigest()
    (folder / name).write_bytes(data)
    return {"mediaType": f"{_TYPES}.{kind}", "digest": f"sha256:{name}", "size": len(data)}


def _data(image: str, file: int) -> bytes:
    return random.Random(f"{image}/{file}").randbytes(_FILE_BYTES)


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()
