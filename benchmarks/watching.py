"""What it costs to watch: a log line for every call, and the status page of a large fleet."""

from collections.abc import Callable, Iterator
from time import perf_counter

from benchmarks import stacks
from benchmarks.calls import ORDER, SMALL, TOTAL, rate
from benchmarks.load import Target, check, fetch, grpc_target, http_target
from benchmarks.results import REPEATS, Row, compare


def access_log() -> Iterator[Row]:
    yield _logged("gRPC", "ours", "text", lambda at: grpc_target(at.grpc, "echo", SMALL))
    yield _logged(
        "A FastAPI app", "routes", "json", lambda at: http_target(at.http, "/app0/total", ORDER, TOTAL)
    )


def _logged(what: str, module: str, form: str, target: Callable[[stacks.Stack], Target]) -> Row:
    server = f'access_log = "all"\nlog_format = "{form}"'
    with stacks.supervisor(module, server=server) as logging, stacks.supervisor(module) as quiet:
        ours, theirs = (rate([target(at)]) for at in (logging, quiet))
        work = f"{what}, 64 in flight, each logged as {form}"
        return compare(work, "calls/s", ours, theirs, "ours, logging only errors", 0.9, 3)


def page() -> Iterator[Row]:
    with stacks.supervisor(apps=2000, settings="idle_timeout = 600\nrequired = false") as stack:
        times = []
        for _ in range(REPEATS):
            began = perf_counter()
            check(b"app1999" in (fetch(stack.metrics, "GET", "/") or b""), "the page")
            times.append((perf_counter() - began) * 1000)
        yield Row("The status page of 2,000 idle apps", "ms", times)
