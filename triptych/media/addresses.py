"""Which addresses a request's URL may reach."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Some Python releases count part of the first as global. The second is a cloud's host agent, at a public address.
_INTERNAL = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))


def is_allowed(address: str, allowed: Iterable[IPv4Network | IPv6Network]) -> bool:
    """True for a public address, or one in `allowed`. An IPv6 address that wraps an IPv4 one is judged as that."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        ip = IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
    if any(ip in network for network in allowed):
        return True
    if isinstance(ip, IPv6Address):
        return ip.is_global and ip in _GLOBAL_UNICAST
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _INTERNAL)
