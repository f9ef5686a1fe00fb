"""Start and stop an app: its own lifespan outermost, and its ASGI app's inside that."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from app_worker.app import App
from app_worker.app_parts.signatures import signature_of

log = logging.getLogger("app_worker")


@asynccontextmanager
async def running(app: App) -> AsyncIterator[tuple[Any, dict[str, Any]]]:
    """Run the app's lifespans. Yields `context().state`, and the state for ASGI scopes."""
    for handler in app.handlers.values():
        handler.prepare()
    async with AsyncExitStack() as stack:
        state = None
        if (manager := app.lifespan) is not None:
            if not isinstance(manager, AbstractAsyncContextManager):
                manager = manager(app) if signature_of(manager).parameters else manager()
            state = await stack.enter_async_context(manager)
        asgi_state = dict(state) if isinstance(state, Mapping) else {}
        if app.asgi is not None:
            await stack.enter_async_context(_asgi_lifespan(app.asgi, asgi_state))
            if state is None:
                state = asgi_state
        if app.grpc and inspect.isawaitable(adding := app.grpc(app.servicers)):
            await adding
        yield state, asgi_state


@asynccontextmanager
async def _asgi_lifespan(asgi: Callable[..., Any], state: dict[str, Any]) -> AsyncIterator[None]:
    inbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    replies: asyncio.Queue[Mapping[str, Any]] = asyncio.Queue()
    serving = False

    async def serve() -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
        try:
            await asgi(scope, inbox.get, replies.put)
        except Exception:
            # The ASGI specification lets an app with no lifespan raise during start-up, so that is no error.
            if serving:
                log.exception("the ASGI app's lifespan failed while it was serving")
        finally:
            replies.put_nowait({"type": "ended"})

    async def step(name: str) -> bool:
        inbox.put_nowait({"type": f"lifespan.{name}"})
        reply = await replies.get()
        if reply["type"].endswith(".failed"):
            raise RuntimeError(f"the ASGI app's {name} failed:\n{reply.get('message', '')}")
        return bool(reply["type"] != "ended")

    task = asyncio.create_task(serve(), name="ASGI lifespan")
    serving = await step("startup")
    try:
        yield
    finally:
        serving = False
        if not task.done():
            await step("shutdown")
