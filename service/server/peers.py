"""With `NEXTITEM_ALLOW_NO_KEY=subnet` and no key, which client addresses may connect.

Docker before version 28 forwards packets from the host's LAN to a container, even if its port is
published only on 127.0.0.1. Those keep their source address, while connections from the host itself
come from the bridge's gateway, and those of other services from the bridge's subnet.
"""

import platform
import sys
from collections.abc import Callable
from ipaddress import IPv4Network, IPv6Address, ip_address
from pathlib import Path

from nextitem.errors import UserError
from nextitem.service.settings import Settings

PeerFilter = Callable[[str], bool]
ROUTE_TABLE = Path("/proc/net/route")


def create_peer_filter(settings: Settings) -> PeerFilter | None:
    """Return a test of a client's IP address, or None if every client may connect."""
    # Docker Desktop's virtual machine is unreachable from the LAN, and uses other source addresses.
    if settings.has_key or settings.allow_no_key != "subnet" or "linuxkit" in platform.release():
        return None
    if not ROUTE_TABLE.exists():
        raise UserError("NEXTITEM_ALLOW_NO_KEY=subnet works only on Linux. Set a key instead.")
    subnets = parse_attached_subnets(ROUTE_TABLE.read_text())

    def is_allowed(host: str) -> bool:
        address = ip_address(host)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return address.is_loopback or any(address in subnet for subnet in subnets)

    return is_allowed


def parse_attached_subnets(route_table: str) -> list[IPv4Network]:
    """Return the destinations that need no gateway, other than the default route."""
    subnets = []
    for line in route_table.splitlines()[1:]:
        fields = line.split()
        destination, gateway, mask = (
            int.from_bytes(bytes.fromhex(fields[index]), sys.byteorder) for index in (1, 2, 7)
        )
        if mask and not gateway:
            subnets.append(IPv4Network((destination, mask.bit_count())))
    return subnets
