"""Static files, beside WhiteNoise under gunicorn."""

import contextlib
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import stacks
from benchmarks.calls import MIB, rate
from benchmarks.load import Target, check, fetch
from benchmarks.results import Row, compare
from benchmarks.stacks import BIN, Stack

SMALL_FILES = 100
SMALL_BYTES = 4096
LARGE_BYTES = 32 * MIB


@contextlib.contextmanager
def whitenoise(folder: Path) -> Iterator[Stack]:
    """With a process for each core. Our front uses one."""
    with stacks.empty() as stack:
        options = ["--workers", os.cpu_count(), "--threads", 8, "--keep-alive", 300]
        options += ["--bind", f"127.0.0.1:{stack.http}", "benchmarks.apps.whitenoise_peer:app"]
        stack.start(BIN / "gunicorn", *options, env={"HOME": str(stack.folder), "STATIC_ROOT": str(folder)})
        stack.wait_for(lambda: stacks.listens(stack.http))
        yield stack


def files_target(port: int, files: list[Path]) -> Target:
    """Each connection asks for the files in turn, with a browser's Accept-Encoding."""
    for file in files:
        check(fetch(port, "GET", f"/static/{file.name}") == file.read_bytes(), file.name)
    *others, last = [f"http://127.0.0.1:{port}/static/{file.name}" for file in files]
    options = ["--h1", "-H", "accept-encoding: gzip, deflate, br, zstd", *others]
    return Target(last, options, None, files[0].stat().st_size)


def static() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, contents = Path(name), random.Random(0)
        small, large = [folder / f"{number}.css" for number in range(SMALL_FILES)], folder / "film.mp4"
        for file in (*small, large):
            file.write_bytes(contents.randbytes(LARGE_BYTES if file == large else SMALL_BYTES))
        settings = f'hosts = ["127.0.0.1"]\nstatic = {{ "/static" = "{folder}" }}'
        with stacks.supervisor("site", settings=settings) as front, whitenoise(folder) as peer:
            for work, files, in_flight, unit, per_call, target in (
                (f"{SMALL_FILES} static files of 4 KiB", small, 64, "files/s", 1, 2),
                ("A static file of 32 MiB", [large], 4, "MiB/s", LARGE_BYTES / MIB, 0.95),
            ):
                ours, theirs = (
                    rate([files_target(at.http, files)], in_flight, per_call) for at in (front, peer)
                )
                work = f"{work}, {in_flight} in flight"
                yield compare(work, unit, ours, theirs, "WhiteNoise, gunicorn gthread", target, repeats=3)
