from app_protos import gateway_pb2 as _gateway_pb2
from app_protos import report_pb2 as _report_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AppRequest(_message.Message):
    __slots__ = ("app", "force")
    APP_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    app: str
    force: bool
    def __init__(self, app: _Optional[str] = ..., force: bool = ...) -> None: ...

class ListAppsRequest(_message.Message):
    __slots__ = ("app",)
    APP_FIELD_NUMBER: _ClassVar[int]
    app: str
    def __init__(self, app: _Optional[str] = ...) -> None: ...

class ListAppsResponse(_message.Message):
    __slots__ = ("front_pid", "listeners", "apps")
    class ListenersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FRONT_PID_FIELD_NUMBER: _ClassVar[int]
    LISTENERS_FIELD_NUMBER: _ClassVar[int]
    APPS_FIELD_NUMBER: _ClassVar[int]
    front_pid: int
    listeners: _containers.ScalarMap[str, str]
    apps: _containers.RepeatedCompositeFieldContainer[AppStatus]
    def __init__(self, front_pid: _Optional[int] = ..., listeners: _Optional[_Mapping[str, str]] = ..., apps: _Optional[_Iterable[_Union[AppStatus, _Mapping]]] = ...) -> None: ...

class AppStatus(_message.Message):
    __slots__ = ("name", "state", "pid", "restarts", "uptime_seconds", "calls_in_flight", "calls_waiting", "calls_total", "calls_per_second", "error_rate", "latency_p50_seconds", "latency_p99_seconds", "pools", "stranded", "memory_bytes", "buffered_bytes", "draining_pids", "last_restart", "start_error", "progress", "silent_seconds", "workers", "cpu_seconds", "code_loaded", "code_differs", "shared", "problem", "routes", "trials", "listen")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    CALLS_WAITING_FIELD_NUMBER: _ClassVar[int]
    CALLS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    CALLS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P50_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P99_SECONDS_FIELD_NUMBER: _ClassVar[int]
    POOLS_FIELD_NUMBER: _ClassVar[int]
    STRANDED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFERED_BYTES_FIELD_NUMBER: _ClassVar[int]
    DRAINING_PIDS_FIELD_NUMBER: _ClassVar[int]
    LAST_RESTART_FIELD_NUMBER: _ClassVar[int]
    START_ERROR_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CODE_LOADED_FIELD_NUMBER: _ClassVar[int]
    CODE_DIFFERS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    LISTEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    pid: int
    restarts: int
    uptime_seconds: float
    calls_in_flight: int
    calls_waiting: int
    calls_total: int
    calls_per_second: float
    error_rate: float
    latency_p50_seconds: float
    latency_p99_seconds: float
    pools: _containers.RepeatedCompositeFieldContainer[_report_pb2.PoolFigures]
    stranded: int
    memory_bytes: int
    buffered_bytes: int
    draining_pids: _containers.RepeatedScalarFieldContainer[int]
    last_restart: Restart
    start_error: str
    progress: _containers.RepeatedCompositeFieldContainer[_report_pb2.CallInFlight]
    silent_seconds: float
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    cpu_seconds: float
    code_loaded: str
    code_differs: bool
    shared: _containers.RepeatedScalarFieldContainer[str]
    problem: str
    routes: _containers.RepeatedCompositeFieldContainer[RouteStatus]
    trials: _containers.RepeatedCompositeFieldContainer[Trial]
    listen: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., restarts: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., calls_in_flight: _Optional[int] = ..., calls_waiting: _Optional[int] = ..., calls_total: _Optional[int] = ..., calls_per_second: _Optional[float] = ..., error_rate: _Optional[float] = ..., latency_p50_seconds: _Optional[float] = ..., latency_p99_seconds: _Optional[float] = ..., pools: _Optional[_Iterable[_Union[_report_pb2.PoolFigures, _Mapping]]] = ..., stranded: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., buffered_bytes: _Optional[int] = ..., draining_pids: _Optional[_Iterable[int]] = ..., last_restart: _Optional[_Union[Restart, _Mapping]] = ..., start_error: _Optional[str] = ..., progress: _Optional[_Iterable[_Union[_report_pb2.CallInFlight, _Mapping]]] = ..., silent_seconds: _Optional[float] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., cpu_seconds: _Optional[float] = ..., code_loaded: _Optional[str] = ..., code_differs: bool = ..., shared: _Optional[_Iterable[str]] = ..., problem: _Optional[str] = ..., routes: _Optional[_Iterable[_Union[RouteStatus, _Mapping]]] = ..., trials: _Optional[_Iterable[_Union[Trial, _Mapping]]] = ..., listen: _Optional[_Iterable[str]] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("pid", "state", "uptime_seconds", "calls_in_flight", "stranded", "memory_bytes", "cpu_seconds", "silent_seconds")
    PID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    STRANDED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    state: str
    uptime_seconds: float
    calls_in_flight: int
    stranded: int
    memory_bytes: int
    cpu_seconds: float
    silent_seconds: float
    def __init__(self, pid: _Optional[int] = ..., state: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., calls_in_flight: _Optional[int] = ..., stranded: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., cpu_seconds: _Optional[float] = ..., silent_seconds: _Optional[float] = ...) -> None: ...

class RouteStatus(_message.Message):
    __slots__ = ("name", "calls_total", "errors_total", "calls_per_second", "error_rate", "latency_p50_seconds", "latency_p99_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CALLS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    ERRORS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    CALLS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P50_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P99_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    calls_total: int
    errors_total: int
    calls_per_second: float
    error_rate: float
    latency_p50_seconds: float
    latency_p99_seconds: float
    def __init__(self, name: _Optional[str] = ..., calls_total: _Optional[int] = ..., errors_total: _Optional[int] = ..., calls_per_second: _Optional[float] = ..., error_rate: _Optional[float] = ..., latency_p50_seconds: _Optional[float] = ..., latency_p99_seconds: _Optional[float] = ...) -> None: ...

class Restart(_message.Message):
    __slots__ = ("time", "reason", "summary")
    TIME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    time: str
    reason: str
    summary: str
    def __init__(self, time: _Optional[str] = ..., reason: _Optional[str] = ..., summary: _Optional[str] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("time", "pid", "why", "ending")
    TIME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    time: str
    pid: int
    why: str
    ending: str
    def __init__(self, time: _Optional[str] = ..., pid: _Optional[int] = ..., why: _Optional[str] = ..., ending: _Optional[str] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ("dry_run",)
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    dry_run: bool
    def __init__(self, dry_run: bool = ...) -> None: ...

class UpgradeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UpgradeResponse(_message.Message):
    __slots__ = ("pid", "version", "listeners")
    class ListenersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LISTENERS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    version: str
    listeners: _containers.ScalarMap[str, str]
    def __init__(self, pid: _Optional[int] = ..., version: _Optional[str] = ..., listeners: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("added", "changed", "removed", "unchanged", "needs_full_restart", "failed")
    class FailedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    UNCHANGED_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FULL_RESTART_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    added: _containers.RepeatedScalarFieldContainer[str]
    changed: _containers.RepeatedScalarFieldContainer[str]
    removed: _containers.RepeatedScalarFieldContainer[str]
    unchanged: _containers.RepeatedScalarFieldContainer[str]
    needs_full_restart: _containers.RepeatedScalarFieldContainer[str]
    failed: _containers.ScalarMap[str, str]
    def __init__(self, added: _Optional[_Iterable[str]] = ..., changed: _Optional[_Iterable[str]] = ..., removed: _Optional[_Iterable[str]] = ..., unchanged: _Optional[_Iterable[str]] = ..., needs_full_restart: _Optional[_Iterable[str]] = ..., failed: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ReadLogsRequest(_message.Message):
    __slots__ = ("app", "follow", "call_id")
    APP_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    app: str
    follow: bool
    call_id: str
    def __init__(self, app: _Optional[str] = ..., follow: bool = ..., call_id: _Optional[str] = ...) -> None: ...

class LogLines(_message.Message):
    __slots__ = ("lines",)
    LINES_FIELD_NUMBER: _ClassVar[int]
    lines: _containers.RepeatedCompositeFieldContainer[LogLine]
    def __init__(self, lines: _Optional[_Iterable[_Union[LogLine, _Mapping]]] = ...) -> None: ...

class LogLine(_message.Message):
    __slots__ = ("time", "level", "app", "pid", "call_id", "message")
    TIME_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    APP_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    time: float
    level: str
    app: str
    pid: int
    call_id: str
    message: str
    def __init__(self, time: _Optional[float] = ..., level: _Optional[str] = ..., app: _Optional[str] = ..., pid: _Optional[int] = ..., call_id: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
