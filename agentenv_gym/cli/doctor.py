"""`agentenv-gym doctor`."""

import getpass
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import typer
from rich.console import Console
from rich.text import Text

from agentenv_gym.cli import isolation
from agentenv_gym.cli.findings import Finding, Status
from agentenv_gym.cli.options import AsJson, Config
from agentenv_gym.errors import SetupError
from agentenv_gym.host import cpu, programs
from agentenv_gym.images.system import debian
from agentenv_gym.settings import Settings
from agentenv_gym.storage.helper.client import fuse_problem
from agentenv_gym.vmm import backend_name, firecracker_release, qemu

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}
_NO_VM = "No VM can start."
_NO_GUEST = "The guest cannot be built."
_REQUIRED = (
    "mke2fs",
    "mksquashfs",
    "mmdebstrap",
    "mount",
    "newuidmap",
    "nsenter",
    "setpriv",
    "unshare",
)
_OPTIONAL = {
    "skopeo": "Only the default image can be used.",
    "buildah": 'The setting builder="host" cannot be used.',
    "slirp4netns": "VMs cannot be given a network.",
}
_ROOM_TO_BUILD_BYTES = 2 << 30


def doctor(as_json: AsJson = False, config: Config = None) -> None:
    """Check this host. The exit code is 1 if something keeps VMs from starting."""
    settings = Settings.load(config)
    backend = backend_name(settings)
    findings = [_system(), _kvm(settings)]
    findings += [_firecracker(settings)] if backend == "firecracker" else [_qemu(), _ptrace()]
    findings += [_fuse(), *_build_tools(), *_optional_tools(), _cache(settings.cache_dir)]
    findings += isolation.findings(settings)
    if as_json:
        report: dict[str, object] = {"backend": backend, "threat_model": isolation.THREAT_MODEL}
        print(json.dumps(report | {"findings": [asdict(x) for x in findings]}, indent=2))
    else:
        console = Console(highlight=False, markup=False, soft_wrap=True)
        console.print(f"Back end: {backend}")
        for each in findings:
            status = f"{each.status:5}", _COLOURS[each.status]
            console.print(Text.assemble(status, f"{each.name:16}{each.found}"))
            for line in filter(None, (each.cost, each.fix and f"Run: {each.fix}")):
                console.print(" " * 21 + line)
        console.print(isolation.THREAT_MODEL)
    raise typer.Exit(any(each.status == "fail" for each in findings))


def _system() -> Finding:
    found = f"{platform.system()} {platform.release()} on {platform.machine()}"
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        return Finding("system", "ok", f"{found}, {cpu.count()} CPUs")
    return Finding("system", "fail", found, "Only Linux on x86-64 is supported.")


def _kvm(settings: Settings) -> Finding:
    problem = cpu.kvm_problem()
    if not problem:
        return Finding("KVM", "ok", "usable")
    status: Status = "fail" if settings.backend == "firecracker" else "warn"
    cost = "Firecracker cannot run. Emulation is slower, and no hardware boundary."
    if not cpu.has_virtualization():
        cost += " No command mends this: it takes bare metal, or nested virtualization."
        return Finding("KVM", status, problem, cost)
    if Path("/dev/kvm").exists():
        fix = f"sudo usermod -aG kvm {getpass.getuser()} && newgrp kvm"
    else:
        fix = f"sudo modprobe {'kvm_intel' if 'Intel' in cpu.model() else 'kvm_amd'}"
    return Finding("KVM", status, problem, cost, fix)


def _firecracker(settings: Settings) -> Finding:
    program = firecracker_release.locate(settings)
    if program is None:
        return Finding("Firecracker", "fail", "missing", _NO_VM, "agentenv-gym setup")
    try:
        return Finding("Firecracker", "ok", f"{firecracker_release.version(program)} at {program}")
    except SetupError as error:
        remove = "unset AGENTENV_FIRECRACKER" if settings.firecracker else f"rm {program}"
        return Finding("Firecracker", "fail", str(error), _NO_VM, f"{remove} && agentenv-gym setup")


def _qemu() -> Finding:
    fix = programs.install(programs.PACKAGES[qemu.PROGRAM])
    program = programs.locate(qemu.PROGRAM)
    if program is None:
        return Finding("QEMU", "fail", f"{qemu.PROGRAM} is missing", _NO_VM, fix)
    try:
        return Finding("QEMU", "ok", f"{qemu.version(program)} at {program}")
    except SetupError as error:
        return Finding("QEMU", "fail", str(error), _NO_VM, fix)


def _ptrace() -> Finding:
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    level = int(scope.read_text()) if scope.exists() else 0
    if level <= (1 if os.geteuid() else 2):
        return Finding("ptrace", "ok", "a child process's memory can be read")
    cost = "QEMU's memory cannot be saved or restored." + " Level 3 needs a reboot." * (level == 3)
    fix = "sudo sysctl kernel.yama.ptrace_scope=1"
    return Finding("ptrace", "fail", f"kernel.yama.ptrace_scope is {level}", cost, fix)


def _fuse() -> Finding:
    problem = fuse_problem()
    if not problem:
        return Finding("FUSE", "ok", "usable")
    cost = "Layers are downloaded and written out whole before a VM starts: slower, but right."
    fix = programs.install("fuse3") if "installed" in problem else "sudo modprobe fuse"
    return Finding("FUSE", "warn", problem, cost, fix)


def _build_tools() -> Iterator[Finding]:
    needed = [name for name in _REQUIRED if os.geteuid() or name != "newuidmap"]
    missing = {name: programs.PACKAGES[name] for name in needed if not programs.locate(name)}
    if not debian.KEYRING.exists():
        missing["Debian's signing keys"] = "debian-archive-keyring"
    if missing:
        fix = programs.install(*sorted(set(missing.values())))
        yield Finding("build tools", "fail", f"missing: {', '.join(missing)}", _NO_GUEST, fix)
    else:
        yield Finding("build tools", "ok", ", ".join(needed))
    if os.geteuid() and not missing:
        yield _user_namespaces()


def _optional_tools() -> Iterator[Finding]:
    for name, cost in _OPTIONAL.items():
        if path := programs.locate(name):
            yield Finding(name, "ok", path)
        else:
            yield Finding(name, "warn", "missing", cost, programs.install(programs.PACKAGES[name]))


def _user_namespaces() -> Finding:
    user, name = getpass.getuser(), "user namespaces"
    cost = "Without root, the default image cannot be built."
    ranges = Path("/etc/subuid").read_text() if Path("/etc/subuid").exists() else ""
    if not {user, str(os.getuid())} & {line.partition(":")[0] for line in ranges.splitlines()}:
        fix = f"sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 {user}"
        return Finding(name, "fail", f"{user} has no range in /etc/subuid", cost, fix)
    probe = [programs.require("mmdebstrap", "check the host"), "--unshare-helper", "/bin/true"]
    if subprocess.run(probe, capture_output=True).returncode == 0:
        return Finding(name, "ok", "available")
    has_apparmor = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").exists()
    key = "kernel.apparmor_restrict_unprivileged_userns=0" if has_apparmor else ""
    fix = f"sudo sysctl {key or 'user.max_user_namespaces=15000'}"
    return Finding(name, "fail", "forbidden", cost, fix)


def _cache(folder: Path) -> Finding:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    fix = "export AGENTENV_CACHE_DIR=/path/with/room"
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("cache", "fail", f"{existing} is not a writable folder", _NO_VM, fix)
    free = shutil.disk_usage(existing).free
    found = f"{folder}, {free / 2**30:.1f} GiB free"
    if free < _ROOM_TO_BUILD_BYTES:
        return Finding("cache", "warn", found, "Building the guest takes up to 2 GiB.", fix)
    return Finding("cache", "ok", found)
