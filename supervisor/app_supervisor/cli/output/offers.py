"""What an app offers, for `call` with no handler."""

import json
from typing import Any

from app_protos.gateway_pb2 import Encoding
from app_protos.report_pb2 import Manifest
from app_supervisor.reporting.plain import plain


def handlers(app: str, manifest: Manifest) -> str:
    lines = []
    for handler in manifest.handlers:
        reply = f"stream of {handler.reply.type}" if handler.streams else handler.reply.type
        notes = ["idempotent"] * handler.idempotent + [f"timeout {handler.timeout:g} s"] * bool(
            handler.timeout
        )
        signature = f"{handler.name}({handler.request.type}) -> {reply}"
        lines.append(f"{signature}  [{', '.join(notes)}]" if notes else signature)
        lines += [f"    {line}" for line in handler.doc.splitlines()[:1]]
        fields = json.loads(handler.request.schema or "{}").get("properties", {})
        lines += [f"    {name}: {field.get('type', 'see --json')}" for name, field in fields.items()]
    lines += [f"{method.name}, on the gRPC door" for method in manifest.methods]
    lines += [f"{activity.name}, a Temporal activity" for activity in manifest.activities]
    return "\n".join(lines + [f"a web app, under /{app}/"] * manifest.has_web_app) or "no handlers"


def handlers_as_json(manifest: Manifest) -> Any:
    found = plain(manifest)
    found["asgi"] = found.pop("has_web_app")  # as in `check --json`
    del found["proto_files"]  # reflection serves them
    for payload in filter(
        None, (handler[side] for handler in found["handlers"] for side in ("request", "reply"))
    ):
        payload.update(
            encoding=Encoding.Name(payload["encoding"]).lower(),
            schema=json.loads(payload["schema"] or "null"),
        )
    return found
