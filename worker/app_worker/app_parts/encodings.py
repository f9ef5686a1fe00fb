"""Decode requests and encode replies as bytes, protobuf or JSON, according to a handler's annotations."""

import codecs
import json
import re
import sys
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

from app_protos import gateway_pb2
from app_protos.payloads import is_message_type
from app_protos.report_pb2 import Payload
from app_worker.app_errors import RefusalError

_QUALIFIERS = re.compile(r"<class '|'>|(\w+\.)+(<locals>\.)?")


class Encoding:
    """The base class, and the encoding for `bytes`, which pass through unchanged."""

    kind = gateway_pb2.BYTES

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    def decode(self, payload: bytes) -> Any:
        return payload

    def decode_json(self, payload: bytes) -> Any:
        """Decode a protobuf message from its JSON form, which is how Temporal's clients send one."""
        return self.decode(payload)

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise self._wrong_reply(f"it is {type(value).__name__}")
        return bytes(value)

    def describe(self, schema: Literal["validation", "serialization"] | None = None) -> Payload:
        name = self.annotation.__name__ if type(self.annotation) is type else str(self.annotation)
        return Payload(encoding=self.kind, type=_QUALIFIERS.sub("", name))

    def _wrong_reply(self, why: str) -> RefusalError:
        return RefusalError("handler_error", f"the handler's reply is not {self.describe().type}: {why}")


class _Protobuf(Encoding):
    kind = gateway_pb2.PROTOBUF

    def decode(self, payload: bytes) -> Any:
        try:
            return self.annotation.FromString(payload)
        except Exception:  # the DecodeError of whichever protobuf made the class
            raise self._wrong_request() from None

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, self.annotation):
            raise self._wrong_reply(f"it is {type(value).__name__}")
        return bytes(value.SerializeToString())

    def describe(self, schema: Literal["validation", "serialization"] | None = None) -> Payload:
        payload = super().describe()
        payload.message_type = self.annotation.DESCRIPTOR.full_name
        return payload

    def decode_json(self, payload: bytes) -> Any:
        from google.protobuf import json_format  # the app's own

        try:
            return json_format.Parse(payload, self.annotation())
        except (json_format.ParseError, UnicodeDecodeError):
            raise self._wrong_request() from None

    def _wrong_request(self) -> RefusalError:
        return RefusalError(
            "invalid_request", f"the payload is not a protobuf {self.annotation.DESCRIPTOR.full_name}"
        )


class _Json(Encoding):
    kind = gateway_pb2.JSON

    def __init__(self, annotation: Any) -> None:
        super().__init__(annotation)
        try:
            from pydantic import TypeAdapter, ValidationError
            from pydantic_core import to_json
        except ImportError:
            raise ImportError(
                f"JSON handlers need pydantic 2. Run: {sys.executable} -m pip install 'pydantic>=2.5'"
            ) from None
        self._invalid = ValidationError
        self._to_json = partial(to_json, serialize_unknown=True, bytes_mode="hex")
        self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        self._validator = self._adapter.validator
        self._serializer = self._adapter.serializer

    def decode(self, payload: bytes) -> Any:
        try:
            return self._validator.validate_json(payload.removeprefix(codecs.BOM_UTF8) or b"null")
        except self._invalid as error:
            why = (
                self._explain(error) if payload else f"the handler needs an argument: {self.describe().type}"
            )
            raise RefusalError("invalid_request", why) from None

    def encode(self, value: Any) -> bytes:
        try:
            checked = self._validator.validate_python(value)
        except self._invalid as error:
            raise self._wrong_reply(self._explain(error)) from None
        encoded = self._serializer.to_json(checked, by_alias=True)
        if b"null" in encoded and value is not None and self._lost_a_float(checked, encoded):
            raise self._wrong_reply("it holds inf or nan, which JSON has no way to write")
        return encoded

    def _lost_a_float(self, value: Any, encoded: bytes) -> bool:
        """Whether pydantic wrote null for an infinity or a NaN, which it does silently."""
        try:
            plain = self._serializer.to_python(value, mode=self._exact_mode, warnings=False)
            exact = self._to_json(plain, inf_nan_mode="constants")
        except (TypeError, ValueError):  # some values, such as a set of models, have only a JSON form
            return False
        nulls_differ = exact.count(b"null") < encoded.count(b"null")
        return nulls_differ and exact != self._to_json(plain, inf_nan_mode="null")

    @cached_property
    def _exact_mode(self) -> str:
        """The `to_python` mode that `_lost_a_float` should use.

        JSON mode loses the floats in untyped fields, but it is the only mode that runs an app's JSON-only
        serializers. So it is used only for types that have such a serializer.
        """
        return "json" if "'when_used': 'json" in repr(self._adapter.core_schema) else "python"

    def describe(self, schema: Literal["validation", "serialization"] | None = None) -> Payload:
        payload = super().describe()
        if schema:
            payload.schema = self._schema(schema)
        return payload

    def _schema(self, mode: Literal["validation", "serialization"]) -> str:
        try:
            return json.dumps(self._adapter.json_schema(mode=mode))
        except Exception:  # pydantic can check types that JSON Schema can't express
            return "{}"

    @cached_property
    def _field_names(self) -> set[str]:
        return set(re.findall(r'"([^"]+)": ', self._schema("validation")))

    def _explain(self, error: Any) -> str:
        """Say what is wrong and where, without repeating any of the input, keys included."""
        problems = []
        for problem in error.errors(include_url=False)[:10]:
            path = [
                str(step) if isinstance(step, int) or step in self._field_names else "*"
                for step in problem["loc"]
            ]
            problems.append(f"{'.'.join(path) or 'payload'}: {_safe_message(problem)}")
        more = error.error_count() - len(problems)
        return "; ".join(problems) + (f"; and {more} more" if more else "")


def _safe_message(problem: Mapping[str, Any]) -> str:
    """The message for one of pydantic's errors, replaced by a general one if it could quote the input."""
    kind, message, value = problem["type"], str(problem["msg"]), problem["input"]
    if kind == "union_tag_invalid":
        return f"the tag should be one of {problem['ctx']['expected_tags']}"
    if kind == "uuid_parsing":
        return "Input should be a valid UUID"
    # A validator's own words may quote the value, or any part of a compound one.
    if kind in ("value_error", "assertion_error") and (
        not isinstance(value, str | int | float) or str(value).strip().lower() in message.lower()
    ):
        return "a validator refused it"
    return message


def encoding_for(annotation: Any) -> Encoding:
    if annotation is bytes:
        return Encoding(annotation)
    if is_message_type(annotation):
        return _Protobuf(annotation)
    return _Json(annotation)
