"""Temporary certificates and the workaround for stale OpenSSL errors, on socket pairs."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from spatialdeconv.pipeline.executors.tls import build_security, dask_setup, write_temporary_certificate


@pytest.fixture
def connect_sockets(tmp_path, monkeypatch):
    """Yield a function that returns the server and client ends of a new TLS connection."""
    monkeypatch.setattr(ssl.SSLContext, "sslsocket_class", ssl.SSLSocket)  # undoes dask_setup after the test
    dask_setup()
    security = build_security(write_temporary_certificate(tmp_path))
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_context = security.get_connection_args("worker")["ssl_context"]

    def create_connection():
        server_socket, client_socket = socket.socketpair()
        with ThreadPoolExecutor(1) as executor:
            client_future = executor.submit(client_context.wrap_socket, client_socket)
            server = exit_stack.enter_context(server_context.wrap_socket(server_socket, server_side=True))
            return server, exit_stack.enter_context(client_future.result())

    with ExitStack() as exit_stack:
        yield create_connection


@pytest.mark.parametrize("method_name", ["send", "sendall"])
def test_broken_pipe_does_not_affect_other_connections(connect_sockets, method_name):
    (broken_server, closed_client), (server, client) = connect_sockets(), connect_sockets()
    closed_client.close()
    with pytest.raises(OSError):
        getattr(broken_server, method_name)(b"x")
    server.setblocking(False)
    with pytest.raises(ssl.SSLWantReadError):
        server.recv_into(bytearray(1))
    client.send(b"y")
    assert server.recv(1) == b"y"


def test_temporary_certificate_requires_mutual_authentication(tmp_path):
    listen_arguments = build_security(write_temporary_certificate(tmp_path)).get_listen_args("scheduler")
    assert listen_arguments["require_encryption"]
    assert listen_arguments["ssl_context"].verify_mode == ssl.CERT_REQUIRED
