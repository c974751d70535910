"""The ports that the lab's programs listen on."""

from pathlib import Path

from gpuherd.lab.control_plane import free_ports


def test_no_outgoing_connection_can_have_a_free_port():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ports = free_ports(20)
    assert len(set(ports)) == 20
    assert not [port for port in ports if first <= port <= last]
