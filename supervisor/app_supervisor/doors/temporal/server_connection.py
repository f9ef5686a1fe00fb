"""The front's one connection to the Temporal server."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.converter import DataConverter
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import TLSConfig

from app_supervisor.config.loading import read_text
from app_supervisor.config.settings import TemporalSettings


class _Unread(DataConverter):
    """Passes payloads through. Only the app knows how its own are encoded or encrypted."""

    async def encode(self, values: Sequence[Any]) -> list[Payload]:
        return [value.payload for value in values]

    async def decode(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        return [RawValue(payload) for payload in payloads]


class ServerConnection:
    def __init__(self, settings: TemporalSettings) -> None:
        self._settings = settings
        self._files = (settings.tls_ca, settings.tls_cert, settings.tls_key)
        self._secure = (
            bool(any(self._files) or settings.api_key_file) if settings.tls is None else settings.tls
        )
        # The address for an activity's own client. It is empty if connecting needs the front's credentials.
        self.open_address = "" if self._secure or settings.api_key_file else settings.address
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        # The SDK's own logging would write to standard error, where it could block.
        forwarding = LogForwardingConfig(logging.getLogger("temporalio"), append_log_fields_to_message=False)
        self._runtime = Runtime(
            telemetry=TelemetryConfig(logging=LoggingConfig(TelemetryFilter("WARN", "ERROR"), forwarding))
        )
        # It would log each failure with its text, which belongs in the app's log only.
        logging.getLogger("temporalio.activity").setLevel(logging.ERROR)

    async def client(self) -> Client:
        async with self._connecting:
            if self._client is None:
                ca, cert, key = (Path(path).read_bytes() if path else None for path in self._files)
                tls = TLSConfig(server_root_ca_cert=ca, client_cert=cert, client_private_key=key)
                self._client = await Client.connect(
                    self._settings.address,
                    namespace=self._settings.namespace,
                    api_key=self._api_key(),
                    tls=tls if self._secure else False,
                    data_converter=_Unread(),
                    runtime=self._runtime,
                )
            return self._client

    def read_key_again(self) -> None:
        if self._client:
            self._client.api_key = self._api_key()

    def _api_key(self) -> str | None:
        return read_text(self._settings.api_key_file).strip() if self._settings.api_key_file else None
