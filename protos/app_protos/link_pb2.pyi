from app_protos import report_pb2 as _report_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA: _ClassVar[Kind]
    CREDIT: _ClassVar[Kind]
    PART: _ClassVar[Kind]
    OPEN: _ClassVar[Kind]
    CANCEL: _ClassVar[Kind]
    DISCONNECT: _ClassVar[Kind]
    GRANT: _ClassVar[Kind]
    ASSIGN: _ClassVar[Kind]
    DRAIN: _ClassVar[Kind]
    STOP: _ClassVar[Kind]
    INSPECT: _ClassVar[Kind]
    DESCRIBE: _ClassVar[Kind]
    LOOK: _ClassVar[Kind]
    EXPLAIN: _ClassVar[Kind]
    END: _ClassVar[Kind]
    RELEASE: _ClassVar[Kind]
    WITHDRAWN: _ClassVar[Kind]
    ASK: _ClassVar[Kind]
    PROGRESS: _ClassVar[Kind]
    READY: _ClassVar[Kind]
    FAILED: _ClassVar[Kind]
    REPORT: _ClassVar[Kind]
    ANSWER: _ClassVar[Kind]
DATA: Kind
CREDIT: Kind
PART: Kind
OPEN: Kind
CANCEL: Kind
DISCONNECT: Kind
GRANT: Kind
ASSIGN: Kind
DRAIN: Kind
STOP: Kind
INSPECT: Kind
DESCRIBE: Kind
LOOK: Kind
EXPLAIN: Kind
END: Kind
RELEASE: Kind
WITHDRAWN: Kind
ASK: Kind
PROGRESS: Kind
READY: Kind
FAILED: Kind
REPORT: Kind
ANSWER: Kind

class Batch(_message.Message):
    __slots__ = ("frames", "freed")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    freed: int
    def __init__(self, frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ..., freed: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("call", "kind", "payload", "handler", "slot", "deadline", "until_first", "request", "activity", "rpc", "size", "headers", "status", "more_body", "text", "subprotocol", "failure", "lingers", "working", "completed")
    CALL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    HANDLER_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIRST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    RPC_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    MORE_BODY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SUBPROTOCOL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LINGERS_FIELD_NUMBER: _ClassVar[int]
    WORKING_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    call: int
    kind: Kind
    payload: bytes
    handler: str
    slot: int
    deadline: float
    until_first: bool
    request: str
    activity: bool
    rpc: Rpc
    size: int
    headers: bytes
    status: int
    more_body: bool
    text: bool
    subprotocol: str
    failure: Failure
    lingers: bool
    working: bool
    completed: bool
    def __init__(self, call: _Optional[int] = ..., kind: _Optional[_Union[Kind, str]] = ..., payload: _Optional[bytes] = ..., handler: _Optional[str] = ..., slot: _Optional[int] = ..., deadline: _Optional[float] = ..., until_first: bool = ..., request: _Optional[str] = ..., activity: bool = ..., rpc: _Optional[_Union[Rpc, _Mapping]] = ..., size: _Optional[int] = ..., headers: _Optional[bytes] = ..., status: _Optional[int] = ..., more_body: bool = ..., text: bool = ..., subprotocol: _Optional[str] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., lingers: bool = ..., working: bool = ..., completed: bool = ...) -> None: ...

class Rpc(_message.Message):
    __slots__ = ("peer", "tls", "deadline", "certificate", "common_name", "alternative_names")
    PEER_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    COMMON_NAME_FIELD_NUMBER: _ClassVar[int]
    ALTERNATIVE_NAMES_FIELD_NUMBER: _ClassVar[int]
    peer: str
    tls: bool
    deadline: float
    certificate: str
    common_name: str
    alternative_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, peer: _Optional[str] = ..., tls: bool = ..., deadline: _Optional[float] = ..., certificate: _Optional[str] = ..., common_name: _Optional[str] = ..., alternative_names: _Optional[_Iterable[str]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message", "code", "retryable", "details")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RETRYABLE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    code: str
    retryable: bool
    details: bytes
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., code: _Optional[str] = ..., retryable: bool = ..., details: _Optional[bytes] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("name", "app", "factory", "directory", "env", "threads", "pools", "max_offloads", "max_message", "hang_timeout", "import_only", "routes_are_known", "max_spooled", "slow_after")
    class EnvEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class PoolsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    APP_FIELD_NUMBER: _ClassVar[int]
    FACTORY_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    MAX_OFFLOADS_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HANG_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    IMPORT_ONLY_FIELD_NUMBER: _ClassVar[int]
    ROUTES_ARE_KNOWN_FIELD_NUMBER: _ClassVar[int]
    MAX_SPOOLED_FIELD_NUMBER: _ClassVar[int]
    SLOW_AFTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    app: str
    factory: bool
    directory: str
    env: _containers.ScalarMap[str, str]
    threads: int
    pools: _containers.ScalarMap[str, int]
    max_offloads: int
    max_message: int
    hang_timeout: float
    import_only: bool
    routes_are_known: bool
    max_spooled: int
    slow_after: float
    def __init__(self, name: _Optional[str] = ..., app: _Optional[str] = ..., factory: bool = ..., directory: _Optional[str] = ..., env: _Optional[_Mapping[str, str]] = ..., threads: _Optional[int] = ..., pools: _Optional[_Mapping[str, int]] = ..., max_offloads: _Optional[int] = ..., max_message: _Optional[int] = ..., hang_timeout: _Optional[float] = ..., import_only: bool = ..., routes_are_known: bool = ..., max_spooled: _Optional[int] = ..., slow_after: _Optional[float] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("pools", "wedged_since", "oldest_strand", "thread_names", "blocked_calls", "overdue_background", "queues", "background_tasks")
    class ThreadNamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    POOLS_FIELD_NUMBER: _ClassVar[int]
    WEDGED_SINCE_FIELD_NUMBER: _ClassVar[int]
    OLDEST_STRAND_FIELD_NUMBER: _ClassVar[int]
    THREAD_NAMES_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_CALLS_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    QUEUES_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_TASKS_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.RepeatedCompositeFieldContainer[_report_pb2.PoolFigures]
    wedged_since: float
    oldest_strand: float
    thread_names: _containers.ScalarMap[int, str]
    blocked_calls: _containers.RepeatedScalarFieldContainer[int]
    overdue_background: str
    queues: _containers.RepeatedCompositeFieldContainer[Queue]
    background_tasks: _containers.RepeatedCompositeFieldContainer[BackgroundTask]
    def __init__(self, pools: _Optional[_Iterable[_Union[_report_pb2.PoolFigures, _Mapping]]] = ..., wedged_since: _Optional[float] = ..., oldest_strand: _Optional[float] = ..., thread_names: _Optional[_Mapping[int, str]] = ..., blocked_calls: _Optional[_Iterable[int]] = ..., overdue_background: _Optional[str] = ..., queues: _Optional[_Iterable[_Union[Queue, _Mapping]]] = ..., background_tasks: _Optional[_Iterable[_Union[BackgroundTask, _Mapping]]] = ...) -> None: ...

class BackgroundTask(_message.Message):
    __slots__ = ("name", "state", "error", "traceback")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNPROVEN: _ClassVar[BackgroundTask.State]
        STEADY: _ClassVar[BackgroundTask.State]
        FAILING: _ClassVar[BackgroundTask.State]
    UNPROVEN: BackgroundTask.State
    STEADY: BackgroundTask.State
    FAILING: BackgroundTask.State
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: BackgroundTask.State
    error: str
    traceback: str
    def __init__(self, name: _Optional[str] = ..., state: _Optional[_Union[BackgroundTask.State, str]] = ..., error: _Optional[str] = ..., traceback: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("report", "stacks", "place")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    report: Report
    stacks: _containers.RepeatedCompositeFieldContainer[_report_pb2.Stack]
    place: str
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., stacks: _Optional[_Iterable[_Union[_report_pb2.Stack, _Mapping]]] = ..., place: _Optional[str] = ...) -> None: ...

class Queue(_message.Message):
    __slots__ = ("waiting_calls", "holding_calls")
    WAITING_CALLS_FIELD_NUMBER: _ClassVar[int]
    HOLDING_CALLS_FIELD_NUMBER: _ClassVar[int]
    waiting_calls: _containers.RepeatedScalarFieldContainer[int]
    holding_calls: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, waiting_calls: _Optional[_Iterable[int]] = ..., holding_calls: _Optional[_Iterable[int]] = ...) -> None: ...

class LookRequest(_message.Message):
    __slots__ = ("calls", "whole")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedScalarFieldContainer[int]
    whole: bool
    def __init__(self, calls: _Optional[_Iterable[int]] = ..., whole: bool = ...) -> None: ...

class Look(_message.Message):
    __slots__ = ("places", "bystanders", "seconds")
    class Waits(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OTHER: _ClassVar[Look.Waits]
        OWN_LOCK: _ClassVar[Look.Waits]
        POOL: _ClassVar[Look.Waits]
        SIGNAL: _ClassVar[Look.Waits]
        SLEEP: _ClassVar[Look.Waits]
        OUTSIDE: _ClassVar[Look.Waits]
        CLIENT: _ClassVar[Look.Waits]
    OTHER: Look.Waits
    OWN_LOCK: Look.Waits
    POOL: Look.Waits
    SIGNAL: Look.Waits
    SLEEP: Look.Waits
    OUTSIDE: Look.Waits
    CLIENT: Look.Waits
    class Place(_message.Message):
        __slots__ = ("calls", "key", "waits", "words", "has_timer", "is_queued", "hides_holder")
        CALLS_FIELD_NUMBER: _ClassVar[int]
        KEY_FIELD_NUMBER: _ClassVar[int]
        WAITS_FIELD_NUMBER: _ClassVar[int]
        WORDS_FIELD_NUMBER: _ClassVar[int]
        HAS_TIMER_FIELD_NUMBER: _ClassVar[int]
        IS_QUEUED_FIELD_NUMBER: _ClassVar[int]
        HIDES_HOLDER_FIELD_NUMBER: _ClassVar[int]
        calls: _containers.RepeatedScalarFieldContainer[int]
        key: str
        waits: Look.Waits
        words: str
        has_timer: bool
        is_queued: bool
        hides_holder: bool
        def __init__(self, calls: _Optional[_Iterable[int]] = ..., key: _Optional[str] = ..., waits: _Optional[_Union[Look.Waits, str]] = ..., words: _Optional[str] = ..., has_timer: bool = ..., is_queued: bool = ..., hides_holder: bool = ...) -> None: ...
    class Bystander(_message.Message):
        __slots__ = ("waits", "call", "may_hold_lock", "may_hold_connection", "is_job")
        WAITS_FIELD_NUMBER: _ClassVar[int]
        CALL_FIELD_NUMBER: _ClassVar[int]
        MAY_HOLD_LOCK_FIELD_NUMBER: _ClassVar[int]
        MAY_HOLD_CONNECTION_FIELD_NUMBER: _ClassVar[int]
        IS_JOB_FIELD_NUMBER: _ClassVar[int]
        waits: Look.Waits
        call: int
        may_hold_lock: bool
        may_hold_connection: bool
        is_job: bool
        def __init__(self, waits: _Optional[_Union[Look.Waits, str]] = ..., call: _Optional[int] = ..., may_hold_lock: bool = ..., may_hold_connection: bool = ..., is_job: bool = ...) -> None: ...
    PLACES_FIELD_NUMBER: _ClassVar[int]
    BYSTANDERS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Look.Place]
    bystanders: _containers.RepeatedCompositeFieldContainer[Look.Bystander]
    seconds: float
    def __init__(self, places: _Optional[_Iterable[_Union[Look.Place, _Mapping]]] = ..., bystanders: _Optional[_Iterable[_Union[Look.Bystander, _Mapping]]] = ..., seconds: _Optional[float] = ...) -> None: ...

class SlowCalls(_message.Message):
    __slots__ = ("calls",)
    class Call(_message.Message):
        __slots__ = ("number", "began", "ended", "streams")
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        BEGAN_FIELD_NUMBER: _ClassVar[int]
        ENDED_FIELD_NUMBER: _ClassVar[int]
        STREAMS_FIELD_NUMBER: _ClassVar[int]
        number: int
        began: float
        ended: float
        streams: bool
        def __init__(self, number: _Optional[int] = ..., began: _Optional[float] = ..., ended: _Optional[float] = ..., streams: bool = ...) -> None: ...
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[SlowCalls.Call]
    def __init__(self, calls: _Optional[_Iterable[_Union[SlowCalls.Call, _Mapping]]] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("where", "cause", "seconds", "is_poll")
    WHERE_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_POLL_FIELD_NUMBER: _ClassVar[int]
    where: str
    cause: str
    seconds: float
    is_poll: bool
    def __init__(self, where: _Optional[str] = ..., cause: _Optional[str] = ..., seconds: _Optional[float] = ..., is_poll: bool = ...) -> None: ...

class Explanations(_message.Message):
    __slots__ = ("calls",)
    class CallsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Explanation
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Explanation, _Mapping]] = ...) -> None: ...
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.MessageMap[int, Explanation]
    def __init__(self, calls: _Optional[_Mapping[int, Explanation]] = ...) -> None: ...
