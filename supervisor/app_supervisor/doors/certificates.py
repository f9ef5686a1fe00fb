"""The TLS certificate, its key and the client authority, kept as they are on disk."""

import asyncio
import contextlib
import logging
import ssl
from pathlib import Path
from typing import NamedTuple

from app_protos.process.memory_files import memory_file
from app_supervisor.config import ConfigError
from app_supervisor.config.settings import ServerSettings

log = logging.getLogger("app_supervisor")

_POLL_SECONDS = 1


class Pem(NamedTuple):
    chain: bytes
    key: bytes
    authority: bytes | None


class Identity(NamedTuple):
    """One reading of the files, in which the key fits the certificate."""

    pem: Pem
    grpc: ssl.SSLContext
    http: ssl.SSLContext


class Certificates:
    """New connections use the `current` certificate. Open ones keep the one that they began with."""

    def __init__(self, server: ServerSettings, last: Pem | None = None) -> None:
        """`last` is the previous front's certificate, which stays in use if the files on disk are invalid."""
        assert server.tls_cert and server.tls_key
        self._chain, self._key, self._authority = server.tls_cert, server.tls_key, server.tls_client_ca
        try:
            self.current = self.read()
        except ConfigError:
            if last is None:
                raise
            self.current = _identity(last)

    def read(self) -> Identity:
        """Read and check the TLS files. Raises ConfigError."""
        try:
            return _identity(self._read_pem())
        except OSError as error:
            message = f"server: the TLS files must be PEM, and the key the certificate's own: {error}"
            raise ConfigError(message) from None

    def _read_pem(self) -> Pem:
        try:
            authority = Path(self._authority).read_bytes() if self._authority else None
            return Pem(Path(self._chain).read_bytes(), Path(self._key).read_bytes(), authority)
        except OSError as error:
            raise ConfigError(f"server: can't read the TLS file {error.filename}: {error.strerror}") from None

    def use(self, identity: Identity) -> None:
        if identity.pem != self.current.pem:
            self.current = identity
            log.info("the TLS files have changed, and new connections now use them")

    async def watch(self) -> None:
        """Poll the files for changes. Comparing contents catches any way of replacing a file or a symlink."""
        problem, times = "", 0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if await asyncio.to_thread(self._read_pem) != self.current.pem:
                    self.use(await asyncio.to_thread(self.read))
                problem = ""
            except ConfigError as error:
                problem, times = str(error), times + 1 if str(error) == problem else 1
                # On the first failure, the key and certificate may be halfway through an update.
                if times == 2:
                    log.error("keeping the old TLS certificate: %s", problem)


def _identity(pem: Pem) -> Identity:
    return Identity(pem, _context(pem, "h2"), _context(pem, "h2", "http/1.1"))


def _context(pem: Pem, *protocols: str) -> ssl.SSLContext:
    with contextlib.ExitStack() as files:

        def path_of(contents: bytes) -> str:
            """`ssl` loads a key only from a path, and the file on disk may have changed since it was read."""
            file = files.enter_context(open(memory_file("tls"), "wb", buffering=0))
            file.write(contents)
            return f"/proc/self/fd/{file.fileno()}"

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION  # which HTTP/2 forbids
        context.set_alpn_protocols(protocols)
        context.load_cert_chain(path_of(pem.chain), path_of(pem.key), password="")
        if pem.authority is not None:
            context.load_verify_locations(path_of(pem.authority))
            context.verify_mode = ssl.CERT_REQUIRED
        return context
