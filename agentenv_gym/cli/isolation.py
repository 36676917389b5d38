"""What `doctor` says about how well VMs are kept apart. docs/isolation.md has the threat model."""

from collections.abc import Iterator

from agentenv_gym import network
from agentenv_gym.cli.findings import Finding, Status
from agentenv_gym.host import cgroups, privileges
from agentenv_gym.settings import Settings
from agentenv_gym.vmm import backend_name, firecracker_release, jail

THREAT_MODEL = (
    "The policy is taken to be hostile, and Dockerfiles and the store are trusted. Emulation is no "
    "hardware boundary, and `shared` grading is not tamper-proof."
)


def findings(settings: Settings) -> Iterator[Finding]:
    yield _confinement(settings)
    if home := cgroups.home():
        yield Finding("cgroups", "ok", f"{', '.join(cgroups.controllers(home))} under {home}")
    else:
        cost = "Nothing limits a VMM that has been broken into. It takes a delegated cgroup v2."
        yield Finding("cgroups", "warn", "no group can be made", cost)
    if problem := network.problem():
        is_needed = {settings.network, settings.grader_network or "none"} != {"none"}
        status: Status = "fail" if is_needed else "warn"
        yield Finding("network", status, problem, "VMs cannot be given a network.")
    else:
        yield Finding("network", "ok", f"can be given; the setting is {settings.network!r}")


def _confinement(settings: Settings) -> Finding:
    cost = "A guest that breaks into its VMM can do what your user can."
    if backend_name(settings) == "qemu":
        if any(option.startswith("--reuid") for option in privileges.dropping()):
            return Finding("confinement", "ok", "QEMU has a seccomp filter, and a user of its own")
        return Finding("confinement", "warn", "QEMU has a seccomp filter, but your user", cost)
    program = firecracker_release.locate(settings)
    if problem := jail.problem(program) if program else "it is missing":
        return Finding("confinement", "warn", f"Firecracker is not jailed: {problem}", cost)
    return Finding("confinement", "ok", "Firecracker runs under its jailer")
