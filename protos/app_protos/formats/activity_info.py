"""How an activity's info and heartbeats cross the link.

They go as JSON, by field name, since the front and a worker may have different releases of Temporal's SDK.
"""

import base64
import dataclasses
import json
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any

from app_protos.formats import headers

# The name of an app's dynamic activity, which takes every activity type that has no function of its own.
DYNAMIC = "(dynamic)"
PAYLOAD_LIMIT = 2 * 1024 * 1024 - 4096  # Temporal's limit, less room for the message around a payload

_ENCODED = "temporal_payloads"


def dump_info(info: Any) -> str:
    """Serialize an `activity.Info`, apart from the two fields that `ActivityTask` carries itself."""
    fields = _fields(info)
    del fields["task_token"], fields["heartbeat_details"]
    return json.dumps(fields, default=_tag)


def load_info(text: str, classes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an `activity.Info`. A value whose class is not among `classes` becomes None."""

    def untag(value: dict[str, Any]) -> Any:
        if "$time" in value:
            return datetime.fromisoformat(value["$time"])
        if "$seconds" in value:
            return timedelta(seconds=value["$seconds"])
        if "$class" in value:
            kind = classes.get(value["$class"])
            return kind and kind(**known_fields(kind, value))
        return value

    fields: dict[str, Any] = json.loads(text, object_hook=untag)
    return fields


def metadata(packed: bytes, info: dict[str, object]) -> headers.Metadata:
    """Build an activity's `context().metadata`. One that no workflow started has no workflow ids."""
    return headers.unpack_metadata(packed) | {
        f"temporal-{name.replace('_', '-')}": str(info[name])
        for name in ("workflow_id", "workflow_run_id", "activity_id", "attempt")
        if info[name]
    }


def known_fields(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the items of `values` that are fields of the dataclass `kind`."""
    return {field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}


def dump_heartbeat(payloads: Iterable[bytes]) -> bytes:
    """Wrap heartbeat details, already encoded by the app's data converter, as a call's JSON progress."""
    return json.dumps({_ENCODED: [base64.b64encode(payload).decode() for payload in payloads]}).encode()


def load_heartbeat(progress: Any) -> list[bytes] | None:
    """Undo `dump_heartbeat`, given the parsed JSON. None if `context().heartbeat()` sent the progress."""
    if isinstance(progress, dict) and _ENCODED in progress:
        return [base64.b64decode(payload) for payload in progress[_ENCODED]]
    return None


def _fields(value: Any) -> dict[str, Any]:
    return {name: field for name, field in vars(value).items() if not name.startswith("_")}


def _tag(value: Any) -> dict[str, Any]:
    if isinstance(value, datetime):
        return {"$time": value.isoformat()}
    if isinstance(value, timedelta):
        return {"$seconds": value.total_seconds()}
    return {"$class": type(value).__name__, **(_fields(value) if dataclasses.is_dataclass(value) else {})}
