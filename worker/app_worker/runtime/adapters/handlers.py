"""Calls to an `@app.handler` function."""

from app_worker.runtime.link_call import LinkCall


class HandlerCall(LinkCall):
    async def serve(self) -> None:
        self.withdraw_if_draining()
        handler = self.host.app.handlers[self.handler]
        if handler.progress_timeout:
            self.host.progress_checked[self] = handler
        payload, self.payload = self.payload, b""
        await self.reply(await handler.run(self, payload))
