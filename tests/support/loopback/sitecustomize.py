"""Rejects non-loopback sockets. The Dask tests put this directory on the PYTHONPATH of every subprocess."""

import sys


def _reject_non_loopback_address(event, arguments):
    if event in ("socket.bind", "socket.connect") and isinstance(address := arguments[1], tuple):
        assert address[0] in ("127.0.0.1", "::1"), f"{event} to {address}"


sys.addaudithook(_reject_non_loopback_address)
