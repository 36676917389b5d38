"""The host's end of one VM's network device."""

import fcntl
import os
import socket
import struct
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from agentenv_gym.errors import HostError, SetupError
from agentenv_gym.guest.constants import GATEWAY, LINK_PREFIX
from agentenv_gym.host import children, privileges, programs
from agentenv_gym.network.namespace import Namespace
from agentenv_gym.network.policy import Policy
from agentenv_gym.settings import VmSettings

TAP = "tap0"

_PURPOSE = "give a VM a network"
_TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x4004_54CA, 0x4004_54CB, 0x4004_54CC
_TAP_FLAGS = 0x0002 | 0x1000
# This is fixed because a restored guest still has it in its ARP cache.
_GATEWAY_MAC = "02:00:00:00:00:01"
_UPLINK_OPTIONS = [
    "--configure",
    "--cidr=169.254.101.0/24",
    "--disable-host-loopback",
    "--disable-dns",
    "--enable-seccomp",
    "--netns-type=path",
]
_SYSCTLS = {"ip_forward": 1, "icmp_ratelimit": 0}
_DNS_PORT = 53


def problem() -> str | None:
    """Say why no VM can be given a network, if none can."""
    if missing := privileges.lacking("SYS_ADMIN", "NET_ADMIN"):
        return f"it takes root, or the capabilities {' and '.join(missing)}"
    if not os.access(_TUN, os.R_OK | os.W_OK):
        return f"{_TUN} is missing or cannot be opened"
    return None


class Link:
    """One VM's tap device in its own namespace and, once connected, its uplink and DNS server."""

    guest_mac = "02:00:00:00:00:02"

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.refused_names: Callable[[], int] = int
        """Returns how many of the VM's DNS queries have been refused."""
        self._resolver_failure: Callable[[], str] = str
        self._uplink: subprocess.Popen[bytes] | None = None

    def open_tap(self) -> int:
        return self.namespace.run(_open_tap)

    def set_tap_owner(self, user: int) -> None:
        """Let a user who has no capabilities open the tap."""
        with open(self.open_tap(), "rb", buffering=0) as tap:
            fcntl.ioctl(tap, _TUNSETOWNER, user)

    def fault(self) -> HostError | None:
        """Return why the link has stopped working, if the fault lies outside the guest."""
        if failure := self._resolver_failure():
            return HostError(f"the VM's firewall could not open an allowed address: {failure}")
        code = self._uplink.poll() if self._uplink else None
        if code is not None and -code in children.SIGNALS_FROM_OUTSIDE:
            return HostError(f"the VM's network was ended by a signal (number {-code})")
        return None

    def connect(self, policy: Policy, folder: Path, resources: ExitStack) -> None:
        """Let the VM reach what the policy allows, until `resources` is closed."""
        from agentenv_gym.network import rules
        from agentenv_gym.network.resolver import Resolver

        inside = self.namespace.run
        inside(lambda: rules.install(policy.rules))
        listener = inside(_start_routing)
        resolver = Resolver(listener, policy, lambda new: inside(lambda: rules.allow(new)))
        resources.callback(resolver.close)
        self.refused_names = lambda: resolver.refusals
        self._resolver_failure = lambda: resolver.failure
        self._uplink = _start_uplink(self.namespace, folder, resources)


@contextmanager
def attach(settings: VmSettings, folder: Path) -> Iterator[Link]:
    """Make a link that reaches what `settings.network` allows. With "none" it leads nowhere."""
    from pyroute2.netlink.exceptions import NetlinkError

    if reason := problem():
        raise SetupError(f"cannot {_PURPOSE}: {reason}")
    with ExitStack() as resources:
        try:
            link = Link(resources.enter_context(closing(Namespace())))
            link.namespace.run(_create_tap)
            if settings.is_online:
                link.connect(Policy(settings), folder, resources)
        except NetlinkError as error:
            raise SetupError(f"cannot {_PURPOSE}: the kernel refused ({error})") from error
        yield link


def _open_tap() -> int:
    with open(_TUN, "r+b", buffering=0) as device:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _TAP_FLAGS))
        return os.dup(device.fileno())


def _create_tap() -> None:
    from pyroute2 import IPRoute

    with open(_open_tap(), "rb", buffering=0) as tap:
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
    with IPRoute() as ip:
        index = socket.if_nametoindex(TAP)
        ip.link("set", index=index, address=_GATEWAY_MAC, state="up")
        ip.addr("add", index=index, address=GATEWAY, prefixlen=LINK_PREFIX)


def _start_routing() -> socket.socket:
    """Forward the guest's packets, and return the socket on which its name server listens."""
    for name, value in _SYSCTLS.items():
        Path("/proc/sys/net/ipv4", name).write_text(str(value))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind((GATEWAY, _DNS_PORT))
        return listener.dup()


def _start_uplink(
    namespace: Namespace, folder: Path, resources: ExitStack
) -> subprocess.Popen[bytes]:
    program = programs.require("slirp4netns", _PURPOSE)
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as ready, (folder / "network-log").open("w+b") as log:
        with open(writer, "wb"):
            sandbox = [] if os.geteuid() else ["--enable-sandbox"]
            argv = [
                program,
                *_UPLINK_OPTIONS,
                *sandbox,
                f"--ready-fd={writer}",
                namespace.path,
                "uplink",
            ]
            process = children.spawn(argv, cwd=folder, log=log, pass_fds=[writer])
        resources.callback(children.end, process)
        if not ready.read(1):
            log.seek(0)
            raise SetupError(f"cannot {_PURPOSE}: {log.read().decode(errors='replace').strip()}")
    return process
