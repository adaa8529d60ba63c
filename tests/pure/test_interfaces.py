from ipaddress import IPv4Interface
from pathlib import Path

import pytest

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.interfaces import Interface, choose_interface
from ibstack.core.fabric.ports import Port


def interface(name, address=None, **facts):
    return Interface(name, address and IPv4Interface(address), **facts)


LOOPBACK, ETHERNET = interface("lo", "127.0.0.1/8"), interface("eth0", "198.18.0.1/24")
BY_LINK_TYPE = interface("hsn0", "198.19.0.1/24", is_ipoib=True)
OF_THE_PORT = interface("enp5s0", "198.19.1.1/24")
BY_NAME = interface("ibP257s63109", "198.19.2.1/24")
PORT = Port("mlx5_0", 1, "RoCE", "ACTIVE", 100, ("enp5s0",), frozenset(), Path())


def test_link_type_beats_the_ports_own_interface_which_beats_the_name():
    left = [LOOPBACK, ETHERNET, BY_NAME, OF_THE_PORT, BY_LINK_TYPE]
    while left:
        assert choose_interface(left, [PORT])[0] == left.pop()


def test_without_a_fabric_the_route_to_the_scheduler_decides():
    assert choose_interface([LOOPBACK, ETHERNET, OF_THE_PORT], [], routed="198.19.1.1")[0] == OF_THE_PORT


def test_an_interface_without_an_address_is_passed_over_with_the_reason():
    chosen, notes = choose_interface([LOOPBACK, ETHERNET, interface("ib0", is_ipoib=True)], [])
    assert (chosen, notes) == (ETHERNET, ["ib0 has no IPv4 address"])


@pytest.mark.parametrize("wanted", ["eth0", "eth*", "198.18.0.0/16"])
def test_a_name_a_pattern_or_a_subnet_overrides(wanted):
    assert choose_interface([LOOPBACK, BY_LINK_TYPE, ETHERNET], [], wanted)[0] == ETHERNET


def test_a_named_interface_never_falls_back():
    with pytest.raises(IbstackError, match=r"(?s)ib0 is down.*eth0 \(198.18.0.1\)"):
        choose_interface([ETHERNET, interface("ib0", "198.19.0.1/24", is_up=False)], [], "ib0")
