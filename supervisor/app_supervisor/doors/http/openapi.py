"""The handlers, as an OpenAPI document."""

import asyncio
import json
from typing import Any

from app_protos import gateway_pb2
from app_protos.link_pb2 import DESCRIBE
from app_protos.report_pb2 import Handler, Manifest, Payload
from app_protos.transport import turns
from app_supervisor.keeping.keeper import Keeper

_ERROR = {
    "type": "object",
    "required": ["reason", "message", "retryable", "call_id"],
    "properties": {
        "reason": {"type": "string"},
        "message": {"type": "string"},
        "retryable": {"type": "boolean"},
        "call_id": {"type": "string"},
    },
}
_HEADERS = [
    {
        "name": "Call-Timeout",
        "in": "header",
        "description": "Seconds.",
        "schema": {"type": "number", "exclusiveMinimum": 0},
    },
    {
        "name": "Call-Key",
        "in": "header",
        "description": "Calls with one key never overlap.",
        "schema": {"type": "string"},
    },
]
_MEDIA = {gateway_pb2.BYTES: "application/octet-stream", gateway_pb2.PROTOBUF: "application/x-protobuf"}


async def describe(keeper: Keeper) -> Manifest | None:
    """Return the app's manifest, with schemas unless the worker is too busy. None if no worker serves."""
    if not keeper.view.taking_calls:
        return None
    worker = keeper.view.taking_calls[-1].process
    if worker.described is None and (answer := await worker.ask(DESCRIBE, 2)) is not None:
        worker.described = Manifest.FromString(answer)
    return worker.described or worker.manifest


async def document(keepers: list[Keeper]) -> bytes:
    schemas: dict[str, Any] = {"Error": _ERROR}
    paths = {}
    for keeper, manifest in zip(keepers, await asyncio.gather(*map(describe, keepers)), strict=True):
        for handler in manifest.handlers if manifest else ():
            paths[f"/{keeper.name}/{handler.name}"] = {"post": _operation(keeper.name, handler, schemas)}
        await turns.wait(turns.REPORTS)
    return json.dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "app-supervisor", "version": "1"},
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            },
            "security": [{}, {"token": []}],
        }
    ).encode()


def _operation(app: str, handler: Handler, schemas: dict[str, Any]) -> dict[str, Any]:
    error = {"$ref": "#/components/schemas/Error"}
    reply = _content(handler.reply, f"{app}.reply.", schemas)
    if handler.streams:
        item = next(iter(reply.values())).get("schema", {"type": "string", "contentEncoding": "base64"})
        reply = {
            "application/x-ndjson": {
                "schema": {"type": "object", "properties": {"result": item, "error": error}}
            }
        }
    operation = {
        "operationId": f"{app}.{handler.name}",
        "tags": [app],
        "description": handler.doc,
        "parameters": _HEADERS,
        "responses": {
            "200": {
                "description": handler.reply.type + ", one to a line" * handler.streams,
                "content": reply,
            },
            "default": {
                "description": "The call failed.",
                "content": {"application/json": {"schema": error}},
            },
        },
    }
    if handler.HasField("request"):
        operation["requestBody"] = {"content": _content(handler.request, f"{app}.request.", schemas)}
    return operation


def _content(payload: Payload, prefix: str, schemas: dict[str, Any]) -> dict[str, Any]:
    """Return a payload's OpenAPI content.

    Its definitions move to `schemas` under `prefix`, since two apps may each define an `Order`.
    """
    if payload.encoding in _MEDIA:
        return {_MEDIA[payload.encoding]: {}}
    schema = json.loads(payload.schema.replace('"#/$defs/', f'"#/components/schemas/{prefix}') or "{}")
    schemas.update({prefix + name: definition for name, definition in schema.pop("$defs", {}).items()})
    return {"application/json": {"schema": schema}}
