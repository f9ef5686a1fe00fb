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
    __slots__ = ("name", "state", "pid", "restarts", "uptime_seconds", "calls_in_flight", "calls_waiting", "calls_total", "calls_per_second", "error_rate", "latency_p50_seconds", "latency_p99_seconds", "pools", "stranded", "memory_bytes", "buffered_bytes", "draining_pids", "last_restart", "start_error", "progress", "silent_seconds", "workers", "cpu_seconds", "code_loaded", "code_differs", "shared", "problem", "routes", "trials", "listen", "problem_since", "kind", "part_of", "job", "canary", "rolled_back")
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
    PROBLEM_SINCE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PART_OF_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_FIELD_NUMBER: _ClassVar[int]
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
    problem_since: str
    kind: str
    part_of: str
    job: JobStatus
    canary: CanaryStatus
    rolled_back: bool
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., pid: _Optional[int] = ..., restarts: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., calls_in_flight: _Optional[int] = ..., calls_waiting: _Optional[int] = ..., calls_total: _Optional[int] = ..., calls_per_second: _Optional[float] = ..., error_rate: _Optional[float] = ..., latency_p50_seconds: _Optional[float] = ..., latency_p99_seconds: _Optional[float] = ..., pools: _Optional[_Iterable[_Union[_report_pb2.PoolFigures, _Mapping]]] = ..., stranded: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., buffered_bytes: _Optional[int] = ..., draining_pids: _Optional[_Iterable[int]] = ..., last_restart: _Optional[_Union[Restart, _Mapping]] = ..., start_error: _Optional[str] = ..., progress: _Optional[_Iterable[_Union[_report_pb2.CallInFlight, _Mapping]]] = ..., silent_seconds: _Optional[float] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., cpu_seconds: _Optional[float] = ..., code_loaded: _Optional[str] = ..., code_differs: bool = ..., shared: _Optional[_Iterable[str]] = ..., problem: _Optional[str] = ..., routes: _Optional[_Iterable[_Union[RouteStatus, _Mapping]]] = ..., trials: _Optional[_Iterable[_Union[Trial, _Mapping]]] = ..., listen: _Optional[_Iterable[str]] = ..., problem_since: _Optional[str] = ..., kind: _Optional[str] = ..., part_of: _Optional[str] = ..., job: _Optional[_Union[JobStatus, _Mapping]] = ..., canary: _Optional[_Union[CanaryStatus, _Mapping]] = ..., rolled_back: bool = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("schedule", "timezone", "next_run", "last_run", "last_result", "last_run_seconds", "last_success")
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    TIMEZONE_FIELD_NUMBER: _ClassVar[int]
    NEXT_RUN_FIELD_NUMBER: _ClassVar[int]
    LAST_RUN_FIELD_NUMBER: _ClassVar[int]
    LAST_RESULT_FIELD_NUMBER: _ClassVar[int]
    LAST_RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_SUCCESS_FIELD_NUMBER: _ClassVar[int]
    schedule: str
    timezone: str
    next_run: str
    last_run: str
    last_result: str
    last_run_seconds: float
    last_success: str
    def __init__(self, schedule: _Optional[str] = ..., timezone: _Optional[str] = ..., next_run: _Optional[str] = ..., last_run: _Optional[str] = ..., last_result: _Optional[str] = ..., last_run_seconds: _Optional[float] = ..., last_success: _Optional[str] = ...) -> None: ...

class CanaryStatus(_message.Message):
    __slots__ = ("percent", "seconds_left", "total", "routes", "result", "why")
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    percent: float
    seconds_left: float
    total: CanaryRoute
    routes: _containers.RepeatedCompositeFieldContainer[CanaryRoute]
    result: str
    why: str
    def __init__(self, percent: _Optional[float] = ..., seconds_left: _Optional[float] = ..., total: _Optional[_Union[CanaryRoute, _Mapping]] = ..., routes: _Optional[_Iterable[_Union[CanaryRoute, _Mapping]]] = ..., result: _Optional[str] = ..., why: _Optional[str] = ...) -> None: ...

class CanaryRoute(_message.Message):
    __slots__ = ("name", "old", "new")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    NEW_FIELD_NUMBER: _ClassVar[int]
    name: str
    old: CanarySide
    new: CanarySide
    def __init__(self, name: _Optional[str] = ..., old: _Optional[_Union[CanarySide, _Mapping]] = ..., new: _Optional[_Union[CanarySide, _Mapping]] = ...) -> None: ...

class CanarySide(_message.Message):
    __slots__ = ("calls", "errors", "latency_p50_seconds")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P50_SECONDS_FIELD_NUMBER: _ClassVar[int]
    calls: int
    errors: int
    latency_p50_seconds: float
    def __init__(self, calls: _Optional[int] = ..., errors: _Optional[int] = ..., latency_p50_seconds: _Optional[float] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time", "app", "kind", "summary", "ended", "result", "commit", "incident", "routes")
    TIME_FIELD_NUMBER: _ClassVar[int]
    APP_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    INCIDENT_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    time: str
    app: str
    kind: str
    summary: str
    ended: str
    result: str
    commit: str
    incident: str
    routes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, time: _Optional[str] = ..., app: _Optional[str] = ..., kind: _Optional[str] = ..., summary: _Optional[str] = ..., ended: _Optional[str] = ..., result: _Optional[str] = ..., commit: _Optional[str] = ..., incident: _Optional[str] = ..., routes: _Optional[_Iterable[str]] = ...) -> None: ...

class DeployRequest(_message.Message):
    __slots__ = ("restart", "start", "reload", "canary")
    RESTART_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    RELOAD_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    restart: AppRequest
    start: AppRequest
    reload: ReloadRequest
    canary: CanaryRequest
    def __init__(self, restart: _Optional[_Union[AppRequest, _Mapping]] = ..., start: _Optional[_Union[AppRequest, _Mapping]] = ..., reload: _Optional[_Union[ReloadRequest, _Mapping]] = ..., canary: _Optional[_Union[CanaryRequest, _Mapping]] = ...) -> None: ...

class CanaryRequest(_message.Message):
    __slots__ = ("app", "percent", "seconds")
    APP_FIELD_NUMBER: _ClassVar[int]
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    app: str
    percent: float
    seconds: float
    def __init__(self, app: _Optional[str] = ..., percent: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class DeployProgress(_message.Message):
    __slots__ = ("output", "canary", "app", "reload")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    APP_FIELD_NUMBER: _ClassVar[int]
    RELOAD_FIELD_NUMBER: _ClassVar[int]
    output: LogLine
    canary: CanaryStatus
    app: AppStatus
    reload: ReloadResponse
    def __init__(self, output: _Optional[_Union[LogLine, _Mapping]] = ..., canary: _Optional[_Union[CanaryStatus, _Mapping]] = ..., app: _Optional[_Union[AppStatus, _Mapping]] = ..., reload: _Optional[_Union[ReloadResponse, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("name", "calls_total", "errors_total", "calls_per_second", "error_rate", "latency_p50_seconds", "latency_p99_seconds", "problem", "problem_since", "slow_places")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CALLS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    ERRORS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    CALLS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P50_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_P99_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_SINCE_FIELD_NUMBER: _ClassVar[int]
    SLOW_PLACES_FIELD_NUMBER: _ClassVar[int]
    name: str
    calls_total: int
    errors_total: int
    calls_per_second: float
    error_rate: float
    latency_p50_seconds: float
    latency_p99_seconds: float
    problem: str
    problem_since: str
    slow_places: _containers.RepeatedCompositeFieldContainer[SlowPlace]
    def __init__(self, name: _Optional[str] = ..., calls_total: _Optional[int] = ..., errors_total: _Optional[int] = ..., calls_per_second: _Optional[float] = ..., error_rate: _Optional[float] = ..., latency_p50_seconds: _Optional[float] = ..., latency_p99_seconds: _Optional[float] = ..., problem: _Optional[str] = ..., problem_since: _Optional[str] = ..., slow_places: _Optional[_Iterable[_Union[SlowPlace, _Mapping]]] = ...) -> None: ...

class SlowPlace(_message.Message):
    __slots__ = ("place", "calls", "mean_seconds", "last_time", "last_call_id")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    MEAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_TIME_FIELD_NUMBER: _ClassVar[int]
    LAST_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    place: str
    calls: int
    mean_seconds: float
    last_time: str
    last_call_id: str
    def __init__(self, place: _Optional[str] = ..., calls: _Optional[int] = ..., mean_seconds: _Optional[float] = ..., last_time: _Optional[str] = ..., last_call_id: _Optional[str] = ...) -> None: ...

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
