"""Messages as plain JSON values. Protobuf's own mapping would write 64-bit integers as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import Message


def plain(value: Any) -> Any:
    if isinstance(value, Message):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else plain(getattr(value, field.name))
            for field in value.DESCRIPTOR.fields
        }
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in sorted(value.items())}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain(item) for item in value]
    return value
