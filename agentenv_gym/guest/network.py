"""The guest's own end of its network. All VMs have the same addresses, on separate links."""

import os

from . import linux
from .protocol import GATEWAY, GUEST_ADDRESS, LINK_PREFIX

_DEVICE = "eth0"


def configure() -> None:
    """Bring the interfaces up. This runs once, at boot."""
    linux.bring_up("lo")
    if _has_device():
        linux.write_value(f"/proc/sys/net/ipv6/conf/{_DEVICE}/disable_ipv6", 1)
        linux.set_address(_DEVICE, GUEST_ADDRESS, LINK_PREFIX)
        linux.bring_up(_DEVICE)
        linux.set_gateway(GATEWAY)


def resolv_conf() -> str:
    """Return the container's /etc/resolv.conf, or nothing if the VM has no network device."""
    return f"nameserver {GATEWAY}\n" if _has_device() else ""


def _has_device() -> bool:
    return os.path.exists(f"/sys/class/net/{_DEVICE}")
