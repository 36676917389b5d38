"""Run a command with the Firecracker back end: `python -m tests.kvm_host COMMAND...`.

Without KVM, the command runs inside an emulated x86 host whose CPU has SVM. That host sees this
machine's files read-only and has no network. It proves Firecracker's behaviour, not its speed.
"""

import os
import shlex
import subprocess
import sys

from agentenv_gym.builds.builder_image import builder_image
from agentenv_gym.errors import AgentEnvError
from agentenv_gym.host import cpu, programs, progress
from agentenv_gym.images.system import debian, kernel
from agentenv_gym.images.system.build import build_guest, system_packages
from agentenv_gym.images.system.disk import create_disk
from agentenv_gym.settings import Settings
from agentenv_gym.storage.local.cache import Cache
from agentenv_gym.vmm import firecracker_release

PACKAGES = ["busybox-static", "linux-image-amd64"]
MODULES = ["virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay"]
MODULES += ["kvm_amd", "fuse", "tun", "veth", "nft_chain_nat", "nft_masq", "nft_reject_ipv4"]
EXIT_MARK = "kvm_host exit code: "
CACHE = "/run/disk/cache"
VARIABLES = {
    "AGENTENV_BACKEND": "firecracker",
    "AGENTENV_CACHE_DIR": CACHE,
    "HOME": "/run/disk",
    "LANG": "C.UTF-8",
    "PYTEST_TIMEOUT": "1800",
    # Ray takes minutes to start here.
    "RAY_agent_register_timeout_ms": "900000",
    "RAY_health_check_timeout_ms": "900000",
    "RAY_raylet_start_wait_time_s": "900",
    "RAY_worker_register_timeout_seconds": "900",
}
INIT = """
/busybox --install -s /
export PATH=/
mkdir /host /disk /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=524288 host /host
mount -t ext4 -o noinit_itable /dev/vda /disk
mkdir /disk/upper /disk/work /disk/cache
mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work root /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
echo +cpu +memory +pids >/new/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs devtmpfs /new/dev
mkdir -p /new/dev/shm /new/run/disk
mount -t tmpfs shm /new/dev/shm
mount --move /disk /new/run/disk
ln -s /proc/self/fd /new/dev/fd
export PATH=/usr/bin:/bin
exec /switch_root /new /bin/sh -c {script}
"""


def main(command):
    settings = Settings.load()
    cache = Cache(settings.cache_dir)
    guest = build_guest(cache)
    if not cpu.kvm_problem():
        variables = os.environ | {"AGENTENV_BACKEND": "firecracker"}
        setup = [sys.executable, "-c", "from agentenv_gym.cli import main; main()", "setup"]
        return subprocess.call(setup, env=variables) or subprocess.call(command, env=variables)
    firecracker = firecracker_release.require(settings)
    print(f"Firecracker {firecracker_release.version(firecracker)}, in an emulated KVM host")
    variables = VARIABLES | {"AGENTENV_FIRECRACKER": firecracker, "PATH": os.environ["PATH"]}
    builder = builder_image(cache)
    builder.record()
    built = [str(folder.relative_to(cache.root)) for folder in (*guest, builder.folder)]
    steps = [
        ["export", *(f"{name}={value}" for name, value in variables.items())],
        ["cd", str(cache.root)],
        ["cp", "-a", "--parents", *built, CACHE],
        # The benchmark's floor reads a few files of these.
        ["ln", "-s", str(system_packages(cache).parent), CACHE],
        ["cd", os.getcwd()],
        command,
    ]
    script = " && ".join(map(shlex.join, steps))
    return emulate(cache, f"{{ {script}; echo {EXIT_MARK}$?; }} 2>&1 | cat; sleep 60")


def emulate(cache, script):
    def fetch(folder):
        with progress.working("Fetching a kernel for the emulated host") as show:
            debian.extract(PACKAGES, folder, show)

    packages = cache.build_once(cache.entry("packages", [debian.SUITE, PACKAGES]), fetch)
    with cache.temporary_folder() as folder:
        init = INIT.format(script=shlex.quote(script))
        (folder / "initramfs").write_bytes(kernel.initramfs(packages, MODULES, init))
        create_disk(folder / "disk", 65536)
        # One CPU: with two, the kernel's patching of its own code races with the emulator.
        options = """
            -M q35 -accel tcg -cpu max -smp 1 -m 8G -nodefaults -display none -serial stdio
            -no-reboot -initrd initramfs -drive file=disk,format=raw,if=virtio,cache=unsafe
            -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
        """
        arguments = "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off norandmaps"
        # QEMU 7's cmpxchg16b can corrupt the flags.
        arguments += " clearcpuid=cx16"
        # Emulated SVM can lose an interrupt, and only a periodic timer asks again.
        arguments += f" nohz=off highres=off tsc=reliable tsc_early_khz={cpu.tsc_khz()}"
        qemu = programs.require("qemu-system-x86_64", "emulate a host")
        boot = ["-kernel", *packages.glob("boot/vmlinuz-*"), "-append", arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "errors": "replace"}
        with subprocess.Popen([qemu, *options.split(), *boot], cwd=folder, **pipes) as host:
            try:
                for line in host.stdout:
                    if EXIT_MARK in line:
                        return int(line.partition(EXIT_MARK)[2])
                    print(line, end="", flush=True)
            finally:
                host.kill()
    return "the emulated host ended before the command did"


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except AgentEnvError as error:
        sys.exit(f"error: {error}")
