from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JSON: _ClassVar[Encoding]
    BYTES: _ClassVar[Encoding]
    PROTOBUF: _ClassVar[Encoding]
JSON: Encoding
BYTES: Encoding
PROTOBUF: Encoding

class CallRequest(_message.Message):
    __slots__ = ("app", "handler", "payload", "key")
    APP_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    app: str
    handler: str
    payload: bytes
    key: str
    def __init__(self, app: _Optional[str] = ..., handler: _Optional[str] = ..., payload: _Optional[bytes] = ..., key: _Optional[str] = ...) -> None: ...

class CallResponse(_message.Message):
    __slots__ = ("payload", "encoding")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    encoding: Encoding
    def __init__(self, payload: _Optional[bytes] = ..., encoding: _Optional[_Union[Encoding, str]] = ...) -> None: ...
