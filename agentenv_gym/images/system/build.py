"""Building the guest's files on first use."""

import functools
import os
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from agentenv_gym import guest
from agentenv_gym.errors import host_errors
from agentenv_gym.host import programs, progress
from agentenv_gym.images.convert import Converter
from agentenv_gym.images.image import Image
from agentenv_gym.images.system import debian, kernel
from agentenv_gym.storage.formats import sparse
from agentenv_gym.storage.layers.stack import write_layer
from agentenv_gym.storage.local import blobs
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.storage.manifests.record import link_all

_SYSTEM_PACKAGES = (
    *("busybox-static", "linux-image-cloud-amd64", "python3", "python3-msgpack"),
    *("iproute2", "nftables"),
)
_IMAGE_PACKAGES = ("bash", "coreutils", "curl", "git", "procps", "python3")
_DEVICES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
)
_MODULES = (*_DEVICES, "squashfs", "erofs", "overlay")
_INIT = """\
/busybox mount -t squashfs -o ro /dev/vda /root
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root /usr/bin/python3 -I -X utf8 -c {program}
"""
_START_AGENT = "import guest.agent as a; a.main()"
_TOOLS = (
    "usr/bin/busybox",
    "usr/bin/ip",
    "usr/bin/python3*",
    "usr/lib/modules",
    "usr/lib/python3*",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib64",
    "usr/sbin/nft",
)
# Decompressing is slow under emulation, and the host's page cache holds one copy for all VMs.
_SQUASHFS_OPTIONS = ("-quiet", "-no-progress", "-noI", "-noD", "-noF", "-noX", "-no-fragments")
_RECORD = "image.json"
_PURPOSE = "build the guest"


class OwnImage:
    """An image that we make from Debian's packages.

    It is built in the cache. Its layers reach a store only as part of the templates that use it.
    """

    def __init__(self, cache: Cache, name: str, inputs: object, build: Callable[[Path], Image]):
        """`build` puts the layers in an empty folder, and returns their record."""
        self._cache, self._build = cache, build
        self.folder = cache.entry(name, [debian.SUITE, inputs])
        self.key = self.folder.name

    def record(self) -> Image:
        path = self._cache.build_once(self.folder, self._fill) / _RECORD
        with host_errors(f"read the image {self.folder}"):
            return Image.parse(path.read_bytes(), path)

    def lay_out(self, folder: Path) -> Image:
        image = self.record()
        link_all(self.folder, folder, image.layers)
        return image

    def _fill(self, folder: Path) -> None:
        (folder / _RECORD).write_bytes(self._build(folder).text())


def default_image(cache: Cache) -> OwnImage:
    """Return the image that is used when none is named: Debian with a few tools."""
    return OwnImage(cache, "default-image", _IMAGE_PACKAGES, _build_default_image)


class System:
    """The kernel, the initramfs, and the layer of the drive that holds the agent and its Python."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        inputs = [debian.SUITE, _SYSTEM_PACKAGES, _MODULES, _INIT, _TOOLS, _SQUASHFS_OPTIONS]
        self.folder = cache.entry("system", [inputs, _START_AGENT, _agent_source()])
        self.kernel, self.initramfs = self.folder / "kernel", self.folder / "initramfs"

    def build(self) -> str:
        """Build what the cache lacks, and return the name of the layer."""
        self._cache.build_once(self.folder, lambda folder: _build_system(self._cache, folder))
        return next(filter(blobs.is_name, os.listdir(self.folder)))


def build_guest(cache: Cache) -> list[Path]:
    """Build the system and the default image, and return their folders."""
    system, image = System(cache), default_image(cache)
    system.build()
    image.record()
    return [system.folder, image.folder]


def default_image_files(cache: Cache) -> Path:
    """Return a tar archive of a Debian with the default image's packages."""

    def build(folder: Path) -> None:
        with progress.working("Packing the default image's files") as show:
            debian.install(_IMAGE_PACKAGES, folder / "image.tar", show)

    entry = cache.entry("default-image-files", [debian.SUITE, _IMAGE_PACKAGES])
    return cache.build_once(entry, build) / "image.tar"


def system_packages(cache: Cache) -> Path:
    """Return a folder that holds the unpacked kernel, busybox and Python."""

    def build(folder: Path) -> None:
        with progress.working("Fetching Debian's kernel and the agent's Python") as show:
            debian.extract(_SYSTEM_PACKAGES, folder, show)
            _compile_python(folder, "usr/lib")

    return cache.build_once(cache.entry("packages", [debian.SUITE, _SYSTEM_PACKAGES]), build)


def initramfs_for(cache: Cache, program: str) -> bytes:
    """Return an initramfs whose process 1 is a Python program, with the tools drive as its root."""
    init = _INIT.format(program=shlex.quote(program))
    return kernel.initramfs(system_packages(cache), _MODULES, init)


def _build_system(cache: Cache, folder: Path) -> None:
    mksquashfs = programs.require("mksquashfs", _PURPOSE)
    packages = system_packages(cache)
    with (
        progress.working("Packing the kernel and the guest agent"),
        cache.temporary_folder() as root,
    ):
        (folder / "kernel").write_bytes(kernel.uncompressed_kernel(packages))
        (folder / "initramfs").write_bytes(initramfs_for(cache, _START_AGENT))
        # The VMM may run as another user.
        for name in "kernel", "initramfs":
            (folder / name).chmod(0o644)
        _lay_out_tools(packages, root)
        tools = folder / "tools"
        programs.run([mksquashfs, root, tools, "-all-root", *_SQUASHFS_OPTIONS], _PURPOSE)
        write_layer(folder, tools.stat().st_size, sparse.read(tools))
        tools.unlink()


def _lay_out_tools(packages: Path, root: Path) -> None:
    agent = "usr/lib/python3/dist-packages/guest"
    for name in "dev", "proc", "run", "sys", "usr/bin", "usr/sbin", agent:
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
    # Modules that few VMs need, such as those for containers inside it, are loaded on demand.
    (root / "usr/bin/modprobe").symlink_to("busybox")
    for modules in root.glob("usr/lib/modules/*"):
        programs.run([root / "usr/bin/busybox", "depmod", "-b", root, modules.name], _PURPOSE)


def _compile_python(root: Path, folder: str) -> None:
    """Run the guest's own Python on the host to write bytecode, which saves seconds at boot."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader: list[str | Path] = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    options = ["-IS", "-m", "compileall", "-qf", "--invalidation-mode=unchecked-hash"]
    programs.run([*loader, root / "usr/bin/python3", *options, root / folder], _PURPOSE)


def _build_default_image(folder: Path) -> Image:
    tarball, converter = folder / "image.tar", Converter("that is the default", folder)
    with progress.working("Building the default Debian image") as show:
        debian.install(_IMAGE_PACKAGES, tarball, show)
        converter.add(tarball)
        tarball.unlink()
        return converter.finish({"Env": ["LANG=C.UTF-8"]})


@functools.cache
def _agent_source() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in Path(guest.__file__).parent.glob("*.py")}
