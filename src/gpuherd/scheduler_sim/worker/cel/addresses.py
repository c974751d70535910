"""The CEL functions for URLs, IP addresses and networks."""

import ipaddress
import re
from urllib.parse import SplitResult, parse_qs, quote, urlsplit

from gpuherd.scheduler_sim.worker.cel.syntax_pb2 import Tagged
from gpuherd.scheduler_sim.worker.cel.values import text_of

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_Network = ipaddress.IPv4Interface | ipaddress.IPv6Interface  # an interface keeps the bits past the prefix


def url(text: str) -> Tagged:
    if not (urlsplit(text).scheme or text.startswith("/")) or not text.isprintable():
        raise ValueError(f"{text[:64]!r} is not an absolute URL or path")
    return Tagged(kind="url", text=text)


def url_parts(value: Tagged) -> SplitResult:
    return urlsplit(text_of(value, "url"))


def host(value: Tagged) -> str:
    """Returns the URL's host, with its port if it has any."""
    return url_parts(value).netloc.rpartition("@")[2]


def port(value: Tagged) -> str:
    return match[1] if (match := re.search(":([0-9]*)$", host(value))) else ""


def hostname(value: Tagged) -> str:
    return re.sub(":[0-9]*$", "", host(value)).strip("[]")


def escaped_path(value: Tagged) -> str:
    return quote(url_parts(value).path, safe="/%!$&'()*+,;=:@[]")


def query(value: Tagged) -> dict[str, list[str]]:
    return parse_qs(url_parts(value).query, keep_blank_values=True)


def ip(text: str) -> Tagged:
    parsed = ipaddress.ip_address(text)
    if "%" in text or getattr(parsed, "ipv4_mapped", None):
        raise ValueError(f"{text[:64]!r} has a zone, or is an IPv4 address in IPv6 form")
    return Tagged(kind="ip", text=str(parsed))


def address(value: Tagged | str) -> _Address:
    return ipaddress.ip_address(text_of(ip(value) if isinstance(value, str) else value, "ip"))


def is_link_local_multicast(value: Tagged) -> bool:
    packed = address(value).packed
    return packed[:3] == bytes([224, 0, 0]) if len(packed) == 4 else (packed[0], packed[1] & 15) == (255, 2)


def is_global_unicast(value: Tagged) -> bool:
    """Returns whether the address is a global unicast address. Private addresses count as global."""
    parsed = address(value)
    special = parsed.is_unspecified or parsed.is_loopback or parsed.is_multicast or parsed.is_link_local
    return not special and str(parsed) != "255.255.255.255"


def cidr(text: str) -> Tagged:
    first, _, length = text.partition("/")
    if not re.fullmatch("0|[1-9][0-9]{0,2}", length):
        raise ValueError(f"{text[:64]!r} is not a network such as 10.0.0.0/8")
    return Tagged(kind="cidr", text=str(ipaddress.ip_interface(f"{ip(first).text}/{length}")))


def network(value: Tagged | str) -> _Network:
    return ipaddress.ip_interface(text_of(cidr(value) if isinstance(value, str) else value, "cidr"))


def contains_ip(outer: Tagged, inner: Tagged | str) -> bool:
    return address(inner) in network(outer).network


def contains_cidr(outer: Tagged, inner: Tagged | str) -> bool:
    wide, narrow = network(outer).network, network(inner).network
    return narrow.network_address in wide and wide.prefixlen <= narrow.prefixlen
