"""An app's `@activity.defn` functions, with their converter, interceptors and client."""

import functools
import inspect
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Interceptor

from app_protos.formats import activity_info
from app_worker.app import App
from app_worker.runtime.adapters.temporal.converters import converter_of


class Activities:
    """An app's activity definitions. Create this only after the lifespan, which may add more, has started."""

    def __init__(self, app: App) -> None:
        self.converter = converter_of(app)
        self._client: Client | None = app.temporal_client
        of_client = self._client.config()["interceptors"] if self._client else ()
        self.interceptors = [
            *(interceptor for interceptor in of_client if isinstance(interceptor, Interceptor)),
            *app.activity_interceptors,
        ]
        self.definitions: dict[str, Any] = {}
        for func in app.activities:
            # The SDK has no public way to read what `@activity.defn` recorded.
            definition = activity._Definition.must_from_callable(func)
            name = definition.name or activity_info.DYNAMIC
            if inspect.isclass(func):
                raise TypeError(f"the activity {name!r} is a class; pass an instance of it")
            if name in self.definitions or name in app.handlers:
                raise ValueError(f"the app has more than one activity or handler named {name!r}")
            self.definitions[name] = definition

    async def client(self, address: str, namespace: str) -> Client | None:
        """The client for `activity.client()`. Unless the app set one, it connects only when it is used."""
        if self._client is None and address:
            self._client = await Client.connect(
                address, namespace=namespace, data_converter=self.converter, lazy=True
            )
        return self._client


activities_of = functools.cache(Activities)
