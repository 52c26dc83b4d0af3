"""Selection of the scheduler's address, with mock interfaces, routes and name resolution."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from spatialdeconv.pipeline.executors import network
from spatialdeconv.runtime.events import collect_events

ADDRESSES = {
    "lo": "127.0.0.1",
    "usb0": "169.254.0.2",
    "down0": "192.0.2.1",
    "ib0": "192.0.2.2",
    "eth0": "192.0.2.3",
    "eth1": "192.0.2.4",
}


@pytest.fixture
def mock_network(monkeypatch, tmp_path):
    def configure_network(interfaces, hostname_address, default_interface):
        def resolve_hostname(name):
            if hostname_address is None:
                raise socket.gaierror
            return name, [], [hostname_address]

        entries = {name: [SimpleNamespace(family=socket.AF_INET, address=ADDRESSES[name])] for name in interfaces}
        statistics = {name: SimpleNamespace(isup=name != "down0") for name in interfaces}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
        monkeypatch.setattr(psutil, "net_if_stats", lambda: statistics)
        monkeypatch.setattr(socket, "gethostbyname_ex", resolve_hostname)
        monkeypatch.setattr(network, "_ROUTING_TABLE_PATH", tmp_path / "route")
        if default_interface:
            (tmp_path / "route").write_text(f"Iface\tDestination\nib0\t000200C0\n{default_interface}\t00000000\n")

    return configure_network


@pytest.mark.parametrize(
    ("hostname_address", "default_interface", "expected_interface"),
    [
        pytest.param(ADDRESSES["eth1"], "eth0", "eth1", id="hostname"),
        pytest.param("127.0.1.1", "eth0", "eth0", id="loopback hostname"),
        pytest.param("198.51.100.1", "eth0", "eth0", id="non-local hostname"),
        pytest.param(None, "eth0", "eth0", id="unresolvable hostname"),
        pytest.param("127.0.0.1", None, "ib0", id="no default route"),
    ],
)
def test_scheduler_host_is_not_loopback(mock_network, hostname_address, default_interface, expected_interface):
    mock_network(ADDRESSES, hostname_address, default_interface)
    assert network.select_scheduler_host() == ADDRESSES[expected_interface]


def test_scheduler_host_warns_when_only_loopback_exists(mock_network):
    mock_network(["lo", "down0"], "127.0.1.1", None)
    with collect_events() as event_log:
        assert network.select_scheduler_host() == "127.0.0.1"
    assert len(event_log.warnings) == 1
