"""Networks between containers. As in Docker, each is a bridge, and the VM routes for them."""

import os
from collections.abc import Mapping

from . import linux, network, outside
from .constants import GUEST_ADDRESS, SERVICE_RANGE

_IP, _NFT = "/usr/bin/ip", "/usr/sbin/nft"
_NAT = f"""
table ip containers {{
    chain out {{
        type nat hook postrouting priority srcnat;
        ip saddr {SERVICE_RANGE} oifname {network.DEVICE} snat to {GUEST_ADDRESS}
    }}
}}
"""


def connect(pid: int, namespace: int, addresses: Mapping[str, str]) -> None:
    """Give a process's network namespace a device in the network of each of its addresses."""
    if not addresses:
        return
    if not os.path.exists("/sys/module/bridge"):
        _start_routing()
    here, there, routes = [], [], []
    for number, (address, kind) in enumerate(addresses.items()):
        subnet, _, host = address.rpartition(".")
        bridge, gateway = f"br{subnet.rpartition('.')[2]}", f"{subnet}.1"
        if not os.path.exists(f"/sys/class/net/{bridge}"):
            # Without these rules the VM would route from one network to another.
            forbidden = "all" if kind == "internal" else SERVICE_RANGE
            here += [
                f"link add {bridge} up type bridge mcast_snooping 0",
                f"address add {gateway}/24 dev {bridge}",
                f"rule add iif {bridge} to {forbidden} prohibit",
            ]
        peer = f"peer name eth{number} netns {pid}"
        here.append(f"link add {bridge}-{host} up master {bridge} type veth {peer}")
        there += [f"address add {address}/24 dev eth{number}", f"link set eth{number} up"]
        if kind != "internal" and network.has_device():
            routes.append(f"route add default via {gateway}")
    outside.run(_IP, "-batch", "-", script="\n".join([*here, ""]))
    outside.run(_IP, "-batch", "-", script="\n".join([*there, *routes[:1], ""]), network=namespace)


def _start_routing() -> None:
    outside.run(outside.MODPROBE, "-a", "bridge", "veth")
    network.disable_ipv6("default")
    linux.write_value("/proc/sys/net/ipv4/icmp_ratelimit", 0)
    if network.has_device():
        outside.run(outside.MODPROBE, "-a", "nft_chain_nat", "nft_nat")
        outside.run(_NFT, "-f", "-", script=_NAT)
        linux.write_value("/proc/sys/net/ipv4/ip_forward", 1)
