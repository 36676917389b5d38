"""The guest's own end of its network."""

from . import linux


def configure() -> None:
    """Bring the interfaces up. This runs once, at boot."""
    linux.bring_up("lo")


def resolv_conf() -> str:
    """Return the container's /etc/resolv.conf, or nothing if the VM has no network device."""
    return ""
