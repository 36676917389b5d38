"""Virtual machine monitors behind one small interface. Nothing above asks which one it has."""

import functools
import logging

from agentenv_gym.host import cpu
from agentenv_gym.settings import Settings
from agentenv_gym.vmm.firecracker import Firecracker
from agentenv_gym.vmm.interface import Backend
from agentenv_gym.vmm.qemu import Qemu

logger = logging.getLogger(__name__)


def backend_name(settings: Settings) -> str:
    """Resolve `backend="auto"` for this host."""
    if settings.backend != "auto":
        return settings.backend
    return "qemu" if cpu.kvm_problem() else "firecracker"


def open_backend(settings: Settings) -> Backend:
    """Return the back end that the settings ask for, or raise `SetupError`."""
    if backend_name(settings) == "firecracker":
        return Firecracker(settings)
    backend = Qemu()
    if settings.backend == "auto":
        _warn_of_emulation()
    return backend


@functools.cache
def _warn_of_emulation() -> None:
    logger.warning(
        "KVM is not usable (%s), so VMs are emulated by QEMU. That is slower, and no hardware "
        'boundary against a hostile guest. Set backend="qemu" to accept this silently.',
        cpu.kvm_problem(),
    )
