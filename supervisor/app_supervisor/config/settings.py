"""Every key of apps.toml. The text under each one becomes its description in the JSON Schema."""

from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator

from app_supervisor.config import programs
from app_supervisor.config import values as v
from app_supervisor.config.kinds import AppKind

APP_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_-]{0,62}$"
SERVER_LISTENERS = ("grpc", "http", "metrics", "admin")  # the keys of [server] that hold addresses
_MIB = 1 << 20
_PATHS = TypeAdapter(dict[str, v.Path])


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ServerSettings(Table):
    grpc: v.Listener = "127.0.0.1:50051"
    """Where the gRPC door listens: "host:port" or "unix:PATH". Port 0 picks a free port."""
    http: v.Listener = "127.0.0.1:8080"
    """Where the HTTP door listens."""
    metrics: v.Listener = "127.0.0.1:9464"
    """Where /metrics, the probes and the status page listen."""
    state_dir: v.Path = Field(".supervisor", validate_default=True)
    """Holds the admin socket and incident reports."""
    max_memory: v.Size | None = None
    """For all processes together. The default is 90% of the cgroup's limit, if it has one."""
    max_incidents: v.Count = 50
    """Reports kept for each app."""
    log_format: Literal["text", "json"] = "text"
    """How the log is written to standard error."""
    access_log: Literal["errors", "all", "off"] = "errors"
    """Which calls get a line in the log."""
    on_incident: v.Command | None = None
    """A program and its arguments, run for each incident with the report as JSON on its standard input."""
    on_incident_timeout: v.Duration = 30
    """How long that command may run."""
    hang_timeout: v.Duration = 10
    """How long the front's own loop may be silent before the front is replaced."""
    shutdown_delay: v.Delay = 0
    """How long to fail /readyz, and go on serving, after SIGTERM."""
    max_connection_age: v.Duration | None = None
    """Ask gRPC clients to reconnect this often, so that they find new replicas."""
    token_file: v.File | None = None
    """Bearer tokens for the doors, one to a line. SUPERVISOR_TOKEN gives one too."""
    tls_cert: v.File | None = None
    """A PEM certificate chain, for both doors, `admin`, and each "https://" in an app's `listen`."""
    tls_key: v.File | None = None
    """Its PEM key."""
    tls_client_ca: v.File | None = None
    """Require client certificates that this authority signed."""
    allow_unauthenticated: bool = False
    """Let listeners beyond loopback go without a token or client certificates."""
    open_metrics: bool = False
    """Let the metrics listener beyond loopback go without a token."""
    allowed_hosts: tuple[v.HostName, ...] = ()
    """Further Host names by which handlers and metrics may be reached on loopback with no token."""
    forwarded_allow_ips: tuple[str, ...] = ("127.0.0.1", "::1")
    """Proxies whose X-Forwarded-For and X-Forwarded-Proto a web app should believe."""
    admin: v.Listener | None = None
    """Serve the Admin service at this address too."""
    admin_token_file: v.File | None = None
    """Bearer tokens for `admin`. SUPERVISOR_ADMIN_TOKEN gives one too."""

    def listeners(self) -> dict[str, str]:
        return {key: address for key in SERVER_LISTENERS if (address := getattr(self, key))}


class TemporalSettings(Table):
    address: v.Address = "127.0.0.1:7233"
    """The Temporal server."""
    namespace: str = "default"
    """Its namespace."""
    tls: bool | None = None
    """The default is true with an API key or any of the TLS files."""
    tls_ca: v.File | None = None
    """The authority to trust in place of the system's."""
    tls_cert: v.File | None = None
    """A PEM client certificate."""
    tls_key: v.File | None = None
    """Its PEM key."""
    api_key_file: v.File | None = None
    """Holds an API key."""


class AppSettings(Table):
    app: v.AppTarget = ""
    """"module:attribute": an app_worker.App, an ASGI app or a WSGI app."""
    command: programs.Words = ()
    """A program and its arguments, to run in place of `app`."""
    schedule: programs.Schedule | None = None
    """Five cron fields, which make a command a job."""
    timezone: programs.Timezone | None = None
    """For `schedule`, such as "Europe/Lisbon". The default is the host's."""
    part_of: str | None = None
    """Take that app's directory, python, env, env_file, pass_env and user, and follow its deploys."""
    stop_signal: programs.Signal = Field(cast(Any, "TERM"), validate_default=True)
    """Asks a command to finish its work and exit."""
    progress_timeout: v.Duration | None = None
    """A command is hung if it does not send systemd's WATCHDOG=1 this often."""
    before_deploy: programs.Commands = ()
    """Commands to run, in order, before a new release starts."""
    factory: bool = False
    """Call the attribute to get the app."""
    directory: v.Folder = Field(".", validate_default=True)
    """The working directory, first on sys.path."""
    python: v.Program | None = None
    """The interpreter. The default is the supervisor's own."""
    env: dict[v.EnvName, v.EnvValue] = Field({}, repr=False)
    """Variables for this app alone. They win over env_file."""
    env_file: v.File | None = None
    """NAME=value lines, with no interpolation."""
    pass_env: tuple[str, ...] | None = None
    """Inherit only the variables that match these patterns."""
    user: v.User | None = None
    """Run as this user."""
    preload: tuple[str, ...] | None = None
    """Libraries to import once, and share. The default is the common frameworks that the app imports."""
    preload_app: bool = False
    """Import the app itself once, and fork its workers from that."""
    loop: Literal["auto", "asyncio"] = "auto"
    """The event loop. "auto" is uvloop, if the app's environment has it."""
    nice: int | None = Field(None, ge=-20, le=19, strict=True)
    """The scheduling priority of the workers and their children. The default is the supervisor's."""
    cpus: v.Cpus | None = None
    """The numbers of the CPUs that the workers and their children may run on."""
    listen: v.AppListeners = ()
    """Addresses for this app's web routes and servicers alone: host:port, unix:PATH or https://host:port."""
    root_path: v.UrlPrefix = ""
    """A prefix that a proxy strips from requests to `listen` or `hosts`, like uvicorn's --root-path."""
    hosts: tuple[v.HostName, ...] = ()
    """Host names that route here without a path prefix."""
    static: dict[v.UrlPrefix, str] = {}
    """Folders for the front to serve, by URL prefix. A folder's path starts at `directory`."""
    auth: Literal["door", "app"] = "door"
    """"app" lets callers reach a web app's routes, and servicers, without the server's token."""
    timeout: v.Duration = 60
    """For a call to which neither caller nor handler gives one. A job has none unless this is set."""
    timeouts: dict[str, v.Duration] = {}
    """By handler name, by gRPC method, or by a web app's path prefix."""
    slow_after: v.DurationOrOff = 5
    """Log where a call waited, if it took longer than this. "off" turns that off."""
    hang_timeout: v.Duration = 10
    """How long calls may stop finishing, the loop be silent, or a pool be full of strands."""
    strand_timeout: v.Duration = 300
    """How long one strand may live."""
    start_timeout: v.Duration = 60
    """For the import and the lifespan's start."""
    drain_timeout: v.Delay = 30
    """For shutdown, exclusive apps, and calls with no deadline."""
    idle_timeout: v.Duration | None = None
    """Stop when idle this long, and start on the next call."""
    max_backoff: v.Duration = 5
    """The longest wait between failed starts."""
    max_calls: v.Count = 1024
    """Running plus waiting."""
    max_message: v.Size = Field(64 * _MIB, le=1024 * _MIB)
    """One payload."""
    max_body: v.Size = 1024 * _MIB
    """One request body, for a web app."""
    max_buffered: v.Size = 256 * _MIB
    """All that the front holds for this app."""
    max_spooled: v.Size = 2048 * _MIB
    """Temporary files for a WSGI app's slow clients: its uploads in all, and each worker's replies."""
    max_memory: v.Size | None = None
    """The worker with its children."""
    threads: v.Count = 8
    """The default pool's width."""
    pools: dict[str, v.Count] = {}
    """Widths for pools that the code names."""
    max_offloads: v.Count | None = None
    """Running plus queued offloads, strands included."""
    workers: v.Workers = Field(cast(Any, 1), validate_default=True)
    """How many workers serve: a number, or a range such as "1-4" that follows the load."""
    affinity: Literal["off", "client"] = "off"
    """"client" sends all calls from one address to one worker, for as long as that worker serves."""
    health: v.Health | None = None
    """A path to GET, or a handler to call, in each worker. For a command: a command, or an http:// URL."""
    health_interval: v.Duration = 10
    """How often to check `health`."""
    recycle_memory: v.Size | None = None
    """Replace a worker gracefully once it and its children use more."""
    recycle_after: v.Duration | None = None
    """Replace a worker gracefully once it is this old."""
    exclusive: bool = False
    """Never run two of this app's workers at once."""
    required: bool = True
    """/startupz waits for this app."""
    task_queue: str | None = Field(None, min_length=1)
    """Offer the handlers as Temporal activities on this queue."""

    @property
    def kind(self) -> AppKind:
        return AppKind.JOB if self.schedule else AppKind.COMMAND if self.command else AppKind.APP

    @field_validator("static")
    @classmethod
    def _start_at_directory(cls, folders: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        return _PATHS.validate_python(folders, context=info.data.get("directory", ""))


class Config(Table):
    server: ServerSettings
    temporal: TemporalSettings
    apps: dict[str, AppSettings]


def json_schema() -> dict[str, Any]:
    """For editors. It describes the file, where `[defaults]` may hold any of an app's keys."""
    schema = Config.model_json_schema()
    schema.update(
        title="apps.toml", required=["apps"], **{"$schema": "https://json-schema.org/draft/2020-12/schema"}
    )
    schema["properties"]["defaults"] = {"$ref": "#/$defs/AppSettings"}
    schema["properties"]["apps"]["propertyNames"] = {"pattern": APP_NAME}
    return schema
