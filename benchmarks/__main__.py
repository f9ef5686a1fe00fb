"""`python -m benchmarks [NAME...]` prints a table, and leaves it with its chart in benchmarks/results/."""

import compileall
import os
import resource
import sys

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # we start processes while channels are open

from benchmarks import (
    calls,
    commands,
    everyday,
    floods,
    hangs,
    hosted,
    interfaces,
    recovery,
    results,
    scale,
    shapes,
    stacks,
    static,
    watching,
)

BENCHMARKS = {
    run.__name__: run
    for run in (
        *(calls.grpc, calls.http, calls.spread, calls.large, calls.blocking, calls.asgi),
        *(everyday.twenty, everyday.revival),
        *(hosted.wsgi, hosted.servicers, static.static, shapes.shapes),
        *(recovery.crash, commands.programs, hangs.hangs, recovery.neighbour, floods.floods),
        *(scale.workers, scale.memory, scale.start, scale.idle, scale.sleeping, calls.crowd),
        *(watching.access_log, watching.page),
        *(interfaces.clients, interfaces.commands, interfaces.offloads, interfaces.temporal),
    )
}


def main(names: list[str]) -> None:
    if not set(names) <= BENCHMARKS.keys():
        sys.exit(f"choose from: {' '.join(BENCHMARKS)}")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    for source in ("supervisor", "worker", "protos", "benchmarks"):
        compileall.compile_dir(stacks.ROOT / source, quiet=1)
    rows = []
    print(results.HEAD)
    for name in names or BENCHMARKS:
        for row in BENCHMARKS[name]():
            rows.append(row)
            print(row, flush=True)
    (folder := stacks.ROOT / "benchmarks/results").mkdir(exist_ok=True)
    (folder / "table.md").write_text("\n".join([results.HEAD, *map(str, rows), ""]))
    (folder / "performance.svg").write_text(results.chart(rows))


main(sys.argv[1:])
