"""Headers and call metadata cross the link as one value, which the worker unpacks only if asked.

Names and values alternate, with a line feed between them: no HTTP version allows one in a header.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]
Metadata = dict[str, str | bytes]

# If this is a call's first header, its protobuf payload is in JSON form.
PROTOBUF_AS_JSON = b"payload-encoding\njson/protobuf\n"


def pack(headers: Iterable[Iterable[bytes]]) -> bytes:
    return b"\n".join(map(b"\n".join, headers))


def unpack(packed: bytes) -> Headers:
    parts = iter(packed.split(b"\n"))
    return [*zip(parts, parts)]  # noqa: B905 - a keyword would make `zip` take twice as long


def pack_metadata(metadata: Iterable[tuple[str, str | bytes]]) -> bytes:
    """As in gRPC, the values of names that end in `-bin` are bytes."""
    parts = [
        part if isinstance(part, str) else b64encode(part).decode() for pair in metadata for part in pair
    ]
    return "\n".join(parts).encode("latin-1", "replace")


def unpack_metadata(packed: bytes) -> Metadata:
    """A repeated name gives its values joined by commas, as HTTP defines."""
    text: dict[str, str] = {}
    for raw_name, raw_value in unpack(packed):
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        text[name] = f"{text[name]}, {value}" if name in text else value
    return {
        name: b", ".join(binary_values(value)) if name.endswith("-bin") else value
        for name, value in text.items()
    }


def binary_values(header: str) -> list[bytes]:
    """Decode a `-bin` header, into which a proxy may have joined several values."""
    return [_binary_value(value.strip()) for value in header.split(",")]


def _binary_value(value: str) -> bytes:
    """Decode base64, with or without padding."""
    try:
        return b64decode(value + "==")
    except ValueError:  # an HTTP caller may send anything
        return value.encode("latin-1")
