"""Selects the default address of the scheduler, without connecting to any host."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from spatialdeconv.runtime.events import emit_warning

_ROUTING_TABLE_PATH = Path("/proc/net/route")


def select_scheduler_host() -> str:
    """Return an IPv4 address of this machine that is neither loopback nor link-local.

    The order of preference is: the address of the host name, the interface of the default route, any other active
    interface. Loopback is returned, with a warning, only if the machine has no other address.
    """
    active_interfaces = {name for name, statistics in psutil.net_if_stats().items() if statistics.isup}
    interface_by_address = {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in active_interfaces and entry.family == socket.AF_INET
        if not entry.address.startswith(("127.", "169.254."))
    }
    if not interface_by_address:
        emit_warning("This machine has only loopback addresses, so other nodes cannot reach the Dask scheduler.")
        return "127.0.0.1"
    hostname_addresses, default_interfaces = [], []
    with suppress(OSError):
        hostname_addresses = socket.gethostbyname_ex(socket.gethostname())[2]
    with suppress(OSError):
        routes = map(str.split, _ROUTING_TABLE_PATH.read_text().splitlines())
        default_interfaces = [name for name, destination, *_ in routes if destination == "00000000"]
    return max(
        interface_by_address,
        key=lambda address: (address in hostname_addresses, interface_by_address[address] in default_interfaces),
    )
