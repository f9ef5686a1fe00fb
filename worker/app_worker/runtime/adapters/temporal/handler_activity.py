"""Let Temporal call an `@app.handler` function as an activity. This needs no SDK."""

import sys

from app_protos import gateway_pb2
from app_protos.activity_pb2 import ActivityTask, TemporalPayload
from app_protos.formats import activity_info, headers
from app_worker.app_errors import RefusalError
from app_worker.runtime.link_call import LinkCall

_ENCODINGS = {
    gateway_pb2.JSON: b"json/plain",
    gateway_pb2.BYTES: b"binary/plain",
    gateway_pb2.PROTOBUF: b"binary/protobuf",
}
_READABLE = {b"binary/null", b"json/protobuf", *_ENCODINGS.values()}


class HandlerAsActivity(LinkCall):
    async def serve(self) -> None:
        self.withdraw_if_draining()
        handler = self.host.app.handlers[self.handler]
        task, self.payload = ActivityTask.FromString(self.payload), b""
        self.metadata = activity_info.metadata(self.headers, activity_info.load_info(task.info, {}))
        if task.heartbeat_details:
            details = TemporalPayload.FromString(task.heartbeat_details[0])
            if details.metadata.get("encoding") == b"json/plain":
                self.metadata["heartbeat-details-bin"] = details.data
        if handler.progress_timeout:
            self.host.progress_checked[self] = handler
        try:
            reply = await handler.run(self, self._request(task))
        except Exception as error:
            # If the app never imported the SDK, this can't be one of its errors.
            sdk = sys.modules.get("temporalio.exceptions")
            if not (sdk and isinstance(error, sdk.FailureError)):
                raise
            from app_worker.runtime.adapters.temporal.converters import converter_of, fail_with

            await fail_with(self, error, converter_of(self.host.app))
            return
        if len(reply) > activity_info.PAYLOAD_LIMIT:
            raise RefusalError(
                "handler_error", f"the reply has {len(reply)} bytes, and Temporal takes 2 MiB at most"
            )
        described = handler.reply.describe(None)
        result = TemporalPayload(metadata={"encoding": _ENCODINGS[described.encoding]}, data=reply)
        if described.message_type:
            result.metadata["messageType"] = described.message_type.encode()
        await self.reply(result.SerializeToString())

    def _request(self, task: ActivityTask) -> bytes:
        if len(task.arguments) > 1:
            raise RefusalError(
                "invalid_request",
                f"a handler takes one argument or none; the activity has {len(task.arguments)}",
            )
        if not task.arguments:
            return b""
        payload = TemporalPayload.FromString(task.arguments[0])
        encoding = payload.metadata.get("encoding", b"")
        if encoding not in _READABLE:
            name = encoding[:50].decode("latin-1")
            raise RefusalError("invalid_request", f"the payload's encoding, {name}, is not supported")
        if encoding == b"json/protobuf":
            self.headers = headers.PROTOBUF_AS_JSON + self.headers
        return payload.data
