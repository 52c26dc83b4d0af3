"""TLS configuration for Dask, and a workaround for CPython issue gh-148594.

After a system call fails on a TLS socket (EPIPE, for example), CPython leaves the error in OpenSSL's per-thread error
queue. The next non-blocking read on any other TLS socket in that thread then fails with it, and Dask closes a
working connection. Worker jobs load this module with `--preload`.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Security

from spatialdeconv.config.cluster import TlsSettings

_SCRATCH_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clear_error_queue_on_failure(method: Callable[..., Any]) -> Any:
    """Wrap an `SSLSocket` method so that a failed call leaves OpenSSL's error queue empty."""

    def call_method(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except OSError:
            with suppress(ssl.SSLError):  # `ssl` does not expose ERR_clear_error, but a failing set_ciphers calls it
                _SCRATCH_CONTEXT.set_ciphers("no-such-cipher")
            raise

    return call_method


class _ErrorClearingSocket(ssl.SSLSocket):
    read = _clear_error_queue_on_failure(ssl.SSLSocket.read)  # also implements recv and recv_into
    send = _clear_error_queue_on_failure(ssl.SSLSocket.send)
    do_handshake = _clear_error_queue_on_failure(ssl.SSLSocket.do_handshake)


def dask_setup(server: object = None) -> None:
    """Apply the workaround to all new TLS sockets of this process. Dask's preload mechanism requires this name."""
    ssl.SSLContext.sslsocket_class = _ErrorClearingSocket


def write_temporary_certificate(directory: Path) -> TlsSettings:
    """Write a new self-signed certificate and its key to `directory`, which must be private to the user."""
    pem_texts = Security.temporary().get_tls_config_for_role("worker")
    paths = {name: directory / f"{name}.pem" for name in TlsSettings.model_fields}
    for name, path in paths.items():
        path.write_text(pem_texts[name])
    return TlsSettings(**paths)


def build_security(tls: TlsSettings | None) -> Security | None:
    """Return a Dask security object that requires encryption and uses the files of `tls` in every role."""
    if tls is None:
        return None
    roles = ("client", "scheduler", "worker")
    paths = {f"tls_{role}_{name}": str(getattr(tls, name)) for role in roles for name in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=str(tls.ca_file), **paths)
