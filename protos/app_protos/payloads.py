"""Convert between a Python caller's values and payloads."""

import json
from typing import Any

from app_protos.gateway_pb2 import JSON


def is_message_type(kind: object) -> bool:
    """Whether it is a protobuf message's class. A worker has no one `Message` to compare with: see `lent`."""
    return isinstance(kind, type) and hasattr(kind, "DESCRIPTOR") and hasattr(kind, "FromString")


def encode(value: Any) -> bytes:
    """None is no argument, bytes pass through, a message is protobuf, and the rest is JSON."""
    if value is None:
        return b""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if is_message_type(type(value)):
        return bytes(value.SerializeToString())
    return json.dumps(value, separators=(",", ":"), default=_jsonable).encode()


def decode(payload: bytes, encoding: int, response_type: Any = None) -> Any:
    if response_type is None:
        return json.loads(payload) if encoding == JSON else payload
    if response_type is bytes:
        return payload
    if is_message_type(response_type):
        return response_type.FromString(payload)
    from pydantic import TypeAdapter  # slow to import, and most callers never need it

    return TypeAdapter(response_type).validate_json(payload)


def _jsonable(value: object) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value)
