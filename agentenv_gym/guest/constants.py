"""Addresses, names and sizes that the host and the guest must agree on."""

from typing import Final

VSOCK_PORT = 52
GATEWAY, GUEST_ADDRESS, LINK_PREFIX = "169.254.100.1", "169.254.100.2", 30
HOSTNAME = "sandbox"
MAIN = "main"
"""The name of the policy's container, which is Harbor's name for it."""
WARM_UP = "@warm-up"
"""A second container of the main one's image, in which a standby is warmed up out of sight."""
DOCKER_SHM_BYTES = 64 << 20
SPARE_SHELL = "/dev/.shell/sh"
"""The agent's busybox, which every container has. It serves an image that has no shell."""

# How a path can differ from its template.
ADDED: Final = "added"
CHANGED: Final = "changed"
DELETED: Final = "deleted"

FILE, TAKEN_OVER, FOLDER, LINK, UNKNOWN = "file", "taken over", "folder", "link", "unknown"
"""What a watched process can write to. A file that it takes over was made by a later process."""
LOOKED_UP, OPENED, LISTED, RUN, IMPORTED = "looked up", "opened", "listed", "run", "imported"
"""How a traced process can use a path, or for the last one the name of a Python module."""

SERVICE_RANGE = "172.30.240.0/20"
"""The addresses of containers that have networks of their own. Each network takes a /24."""

CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG
    MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM
    BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
""".split()  # noqa: SIM905
"""Linux's capabilities, in the order of their numbers."""

DOCKER_CAPABILITIES = (
    "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE NET_RAW "
    "SYS_CHROOT MKNOD AUDIT_WRITE SETFCAP"
)


def image_device(number: int) -> str:
    """Return the name of the drive with a VM's own image (0), or with one of its further images."""
    return f"vd{chr(ord('c') + number)}" if number else "vdb"
