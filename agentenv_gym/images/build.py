"""Building the guest's files on first use."""

import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

from agentenv_gym import guest
from agentenv_gym.host import programs, progress
from agentenv_gym.images import debian, kernel
from agentenv_gym.storage.cache import Cache

_SYSTEM_PACKAGES = ("busybox-static", "linux-image-cloud-amd64", "python3", "python3-msgpack")
_IMAGE_PACKAGES = ("bash", "coreutils", "curl", "git", "procps", "python3")
_DEVICES = ("virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport")
_MODULES = (*_DEVICES, "squashfs", "erofs", "overlay")
_INIT = """\
/busybox mount -t squashfs -o ro /dev/vda /root
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root /usr/bin/python3 -I -X utf8 -c 'import guest.agent as a; a.main()'
"""
_TOOLS = (
    "usr/bin/busybox",
    "usr/bin/python3*",
    "usr/lib/python3*",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib64",
)
# Decompressing is slow under emulation, and the host's page cache holds one copy for all VMs.
_SQUASHFS_OPTIONS = ("-quiet", "-no-progress", "-noI", "-noD", "-noF", "-noX", "-no-fragments")
_PURPOSE = "build the guest"


@dataclass(frozen=True)
class GuestFiles:
    """The cached files of a guest. Each one's folder is named after its inputs."""

    kernel: Path
    initramfs: Path
    tools: Path
    image: Path
    env: dict[str, str]


def guest_inputs() -> dict[str, list[object]]:
    """Return all that decides what the guest is, without building it."""
    system = [_SYSTEM_PACKAGES, _MODULES, _INIT, _agent_source()]
    return {
        "system": [debian.SUITE, *system, _SQUASHFS_OPTIONS],
        "images": [debian.SUITE, _IMAGE_PACKAGES, _SQUASHFS_OPTIONS],
    }


def build_guest(cache: Cache) -> GuestFiles:
    """Return the guest with the default image, building whatever the cache lacks."""
    entries = {kind: cache.entry(kind, inputs) for kind, inputs in guest_inputs().items()}
    system = cache.build_once(entries["system"], lambda folder: _build_system(cache, folder))
    image = cache.build_once(entries["images"], _build_default_image)
    return GuestFiles(
        kernel=system / "kernel",
        initramfs=system / "initramfs",
        tools=system / "tools",
        image=image / "image",
        env={"LANG": "C.UTF-8"},
    )


def system_packages(cache: Cache) -> Path:
    """Return a folder that holds the unpacked kernel, busybox and Python."""

    def build(folder: Path) -> None:
        with progress.working("Fetching Debian's kernel and the agent's Python") as show:
            debian.extract(_SYSTEM_PACKAGES, folder, show)
            _compile_python(folder, "usr/lib")

    return cache.build_once(cache.entry("packages", [debian.SUITE, _SYSTEM_PACKAGES]), build)


def _build_system(cache: Cache, folder: Path) -> None:
    mksquashfs = programs.require("mksquashfs", _PURPOSE)
    packages = system_packages(cache)
    with (
        progress.working("Packing the kernel and the guest agent"),
        cache.temporary_folder() as root,
    ):
        (folder / "kernel").write_bytes(kernel.uncompressed_kernel(packages))
        (folder / "initramfs").write_bytes(kernel.initramfs(packages, _MODULES, _INIT))
        _lay_out_tools(packages, root)
        argv = [mksquashfs, str(root), str(folder / "tools"), "-all-root", *_SQUASHFS_OPTIONS]
        programs.run(argv, _PURPOSE)


def _lay_out_tools(packages: Path, root: Path) -> None:
    agent = "usr/lib/python3/dist-packages/guest"
    for name in "dev", "proc", "run", "sys", "usr/bin", agent:
        (root / name).mkdir(parents=True)
    for name in "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    for source in (path for pattern in _TOOLS for path in packages.glob(pattern)):
        target = root / source.relative_to(packages)
        if source.is_dir():
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy2(source, target, follow_symlinks=False)
    for name, text in _agent_source().items():
        (root / agent / name).write_bytes(text)
    _compile_python(root, agent)


def _compile_python(root: Path, folder: str) -> None:
    """Run the guest's own Python on the host to write bytecode, which saves seconds at boot."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader: list[str | Path] = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    options = ["-IS", "-m", "compileall", "-qf", "--invalidation-mode=unchecked-hash"]
    programs.run([*loader, root / "usr/bin/python3", *options, root / folder], _PURPOSE)


def _build_default_image(folder: Path) -> None:
    sqfstar = programs.require("sqfstar", _PURPOSE)
    tarball = folder / "image.tar"
    with progress.working("Building the default Debian image") as show:
        debian.install(_IMAGE_PACKAGES, tarball, show)
        with tarball.open("rb") as file:
            programs.run([sqfstar, *_SQUASHFS_OPTIONS, folder / "image"], _PURPOSE, stdin=file)
    tarball.unlink()


@functools.cache
def _agent_source() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in Path(guest.__file__).parent.glob("*.py")}
