"""An app: its handlers, its pools and its lifespan."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from app_worker.app_parts.background import Background
from app_worker.app_parts.handler import Handler
from app_worker.app_parts.servicer_registry import Servicers
from app_worker.app_parts.signatures import signature_of
from app_worker.threads.pool import DEFAULT, Pool

F = TypeVar("F", bound=Callable[..., Any])

_NAME = re.compile(r"\w[\w.-]{0,127}")


class App:
    """One app: its handlers, and optionally a web app, Temporal activities and gRPC servicers.

    `lifespan` is an async context manager, or a function that returns one and takes the app or no argument.
    What it yields is `context().state`. `asgi` or `wsgi` is a web app for the worker to serve as well.

    `activities` are Temporal activity functions. `data_converter` and `activity_interceptors` are what you
    would pass to Temporal's own worker. A lifespan may add to `app.activities`, and may set
    `app.temporal_client`.

    `grpc` is a function, plain or async, that adds servicers to the server that it is given. It is called
    once the lifespan has started. `grpc_interceptors` are what you would pass to grpcio's own server.
    """

    def __init__(
        self,
        *,
        lifespan: Any = None,
        asgi: Callable[..., Any] | None = None,
        wsgi: Callable[..., Any] | None = None,
        activities: Iterable[Callable[..., Any]] = (),
        data_converter: Any = None,
        activity_interceptors: Iterable[Any] = (),
        grpc: Callable[[Any], object] | None = None,
        grpc_interceptors: Iterable[Any] = (),
    ) -> None:
        if asgi is not None and wsgi is not None:
            raise ValueError("an App takes `asgi` or `wsgi`, not both")
        self.lifespan = lifespan
        self.asgi = asgi
        self.wsgi = wsgi
        self.activities = list(activities)
        self.data_converter = data_converter
        self.activity_interceptors = list(activity_interceptors)
        self.temporal_client: Any = None
        self.grpc = grpc
        self.servicers = Servicers(grpc_interceptors)
        self.handlers: dict[str, Handler] = {}
        self.background_tasks: dict[str, Background] = {}
        self.pools: dict[str, Pool] = {}

    def pool(self, name: str, threads: int = 8) -> Pool:
        """Make a thread pool for one dependency, so that if it hangs it can't use up another's threads."""
        if name == DEFAULT.name:
            raise ValueError("the name 'default' is taken; `threads` in apps.toml sets that pool's width")
        _check_name("pool", name, self.pools)
        if threads < 1:
            raise ValueError(f"pool {name!r} needs at least one thread")
        self.pools[name] = Pool(name, threads)
        return self.pools[name]

    @overload
    def handler(self, func: F, /) -> F: ...

    @overload
    def handler(
        self,
        /,
        *,
        name: str | None = None,
        timeout: float | None = None,
        progress_timeout: float | None = None,
        idempotent: bool = False,
        pool: Pool | str | None = None,
    ) -> Callable[[F], F]: ...

    def handler(
        self,
        func: F | None = None,
        /,
        *,
        name: str | None = None,
        timeout: float | None = None,
        progress_timeout: float | None = None,
        idempotent: bool = False,
        pool: Pool | str | None = None,
    ) -> F | Callable[[F], F]:
        """Offer a function to callers, and return it unchanged.

        `idempotent` allows one more run if the worker dies during the first. A handler with
        `progress_timeout` must call `context().heartbeat()`, or yield, at least that often.
        """
        if isinstance(pool, str):
            if pool not in self.pools:
                raise ValueError(f"there is no pool {pool!r}; make it first with app.pool({pool!r})")
            pool = self.pools[pool]
        if any(limit is not None and not limit > 0 for limit in (timeout, progress_timeout)):
            raise ValueError("a handler's timeout must be a positive number of seconds")
        chosen = pool

        def register(func: F) -> F:
            key = name or func.__name__
            _check_name("handler", key, self.handlers)
            self.handlers[key] = Handler(key, func, timeout, progress_timeout, idempotent, chosen)
            return func

        return register if func is None else register(func)

    @overload
    def background(self, func: F, /) -> F: ...

    @overload
    def background(
        self, /, *, name: str | None = None, progress_timeout: float | None = None
    ) -> Callable[[F], F]: ...

    def background(
        self, func: F | None = None, /, *, name: str | None = None, progress_timeout: float | None = None
    ) -> F | Callable[[F], F]:
        """Run a function, async or plain, in each worker for as long as the lifespan. Returns it unchanged.

        If it raises, it is started again. With `progress_timeout` it must call `context().heartbeat()`
        that often, or its worker is replaced. `heartbeat` raises once the worker is to stop.
        """
        if progress_timeout is not None and not progress_timeout > 0:
            raise ValueError("a background task's progress_timeout must be a positive number of seconds")

        def register(func: F) -> F:
            key = name or func.__name__
            _check_name("background task", key, self.background_tasks)
            if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
                raise TypeError(f"background task {key!r} is a generator, and nothing would read it")
            try:
                signature_of(func).bind()
            except TypeError:
                raise TypeError(f"background task {key!r} must take no argument") from None
            self.background_tasks[key] = Background(key, func, progress_timeout)
            return func

        return register if func is None else register(func)


def _check_name(kind: str, name: str, taken: dict[str, Any]) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"a {kind}'s name may hold letters, digits, '_', '-' and '.'; {name!r} does not fit")
    if name in taken:
        raise ValueError(f"the app already has a {kind} named {name!r}")
