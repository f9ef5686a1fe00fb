from app_protos import gateway_pb2 as _gateway_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Handler(_message.Message):
    __slots__ = ("name", "streams", "idempotent", "timeout", "request", "reply", "doc", "takes_stream")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    TAKES_STREAM_FIELD_NUMBER: _ClassVar[int]
    name: str
    streams: bool
    idempotent: bool
    timeout: float
    request: Payload
    reply: Payload
    doc: str
    takes_stream: bool
    def __init__(self, name: _Optional[str] = ..., streams: bool = ..., idempotent: bool = ..., timeout: _Optional[float] = ..., request: _Optional[_Union[Payload, _Mapping]] = ..., reply: _Optional[_Union[Payload, _Mapping]] = ..., doc: _Optional[str] = ..., takes_stream: bool = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("encoding", "type", "schema", "message_type")
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_TYPE_FIELD_NUMBER: _ClassVar[int]
    encoding: _gateway_pb2.Encoding
    type: str
    schema: str
    message_type: str
    def __init__(self, encoding: _Optional[_Union[_gateway_pb2.Encoding, str]] = ..., type: _Optional[str] = ..., schema: _Optional[str] = ..., message_type: _Optional[str] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("handlers", "has_web_app", "wsgi", "plain_threads", "background", "routes", "activities", "methods", "proto_files")
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    HAS_WEB_APP_FIELD_NUMBER: _ClassVar[int]
    WSGI_FIELD_NUMBER: _ClassVar[int]
    PLAIN_THREADS_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    METHODS_FIELD_NUMBER: _ClassVar[int]
    PROTO_FILES_FIELD_NUMBER: _ClassVar[int]
    handlers: _containers.RepeatedCompositeFieldContainer[Handler]
    has_web_app: bool
    wsgi: bool
    plain_threads: int
    background: bool
    routes: _containers.RepeatedCompositeFieldContainer[HttpRoute]
    activities: _containers.RepeatedCompositeFieldContainer[Handler]
    methods: _containers.RepeatedCompositeFieldContainer[Handler]
    proto_files: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, handlers: _Optional[_Iterable[_Union[Handler, _Mapping]]] = ..., has_web_app: bool = ..., wsgi: bool = ..., plain_threads: _Optional[int] = ..., background: bool = ..., routes: _Optional[_Iterable[_Union[HttpRoute, _Mapping]]] = ..., activities: _Optional[_Iterable[_Union[Handler, _Mapping]]] = ..., methods: _Optional[_Iterable[_Union[Handler, _Mapping]]] = ..., proto_files: _Optional[_Iterable[bytes]] = ...) -> None: ...

class HttpRoute(_message.Message):
    __slots__ = ("path", "methods")
    PATH_FIELD_NUMBER: _ClassVar[int]
    METHODS_FIELD_NUMBER: _ClassVar[int]
    path: str
    methods: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, path: _Optional[str] = ..., methods: _Optional[_Iterable[str]] = ...) -> None: ...

class PoolFigures(_message.Message):
    __slots__ = ("name", "threads", "busy", "queued", "stranded", "wait_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    STRANDED_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    threads: int
    busy: int
    queued: int
    stranded: int
    wait_seconds: float
    def __init__(self, name: _Optional[str] = ..., threads: _Optional[int] = ..., busy: _Optional[int] = ..., queued: _Optional[int] = ..., stranded: _Optional[int] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class StackFrame(_message.Message):
    __slots__ = ("file", "line", "function")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("kind", "count", "names", "frames", "pool", "stranded", "call_ids")
    KIND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    STRANDED_FIELD_NUMBER: _ClassVar[int]
    CALL_IDS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    count: int
    names: _containers.RepeatedScalarFieldContainer[str]
    frames: _containers.RepeatedCompositeFieldContainer[StackFrame]
    pool: str
    stranded: bool
    call_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[str] = ..., count: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ..., frames: _Optional[_Iterable[_Union[StackFrame, _Mapping]]] = ..., pool: _Optional[str] = ..., stranded: bool = ..., call_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class CallInFlight(_message.Message):
    __slots__ = ("call_id", "handler", "age_seconds", "state", "labels", "progress")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    call_id: str
    handler: str
    age_seconds: float
    state: str
    labels: _containers.ScalarMap[str, str]
    progress: str
    def __init__(self, call_id: _Optional[str] = ..., handler: _Optional[str] = ..., age_seconds: _Optional[float] = ..., state: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., progress: _Optional[str] = ...) -> None: ...

class Incident(_message.Message):
    __slots__ = ("format", "id", "time", "app", "pid", "reason", "summary", "calls", "pools", "stacks", "log", "missing")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    APP_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    format: int
    id: str
    time: str
    app: str
    pid: int
    reason: str
    summary: str
    calls: _containers.RepeatedCompositeFieldContainer[CallInFlight]
    pools: _containers.RepeatedCompositeFieldContainer[PoolFigures]
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    log: _containers.RepeatedScalarFieldContainer[str]
    missing: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, format: _Optional[int] = ..., id: _Optional[str] = ..., time: _Optional[str] = ..., app: _Optional[str] = ..., pid: _Optional[int] = ..., reason: _Optional[str] = ..., summary: _Optional[str] = ..., calls: _Optional[_Iterable[_Union[CallInFlight, _Mapping]]] = ..., pools: _Optional[_Iterable[_Union[PoolFigures, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., log: _Optional[_Iterable[str]] = ..., missing: _Optional[_Iterable[str]] = ...) -> None: ...
