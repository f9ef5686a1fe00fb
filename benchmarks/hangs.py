"""The corpus of hangs at default settings, beside gunicorn's workers. It leaves a table of its own."""

import asyncio
import math
from collections.abc import Iterator

from benchmarks import stacks
from benchmarks.corpus import servers
from benchmarks.corpus.case import Case
from benchmarks.corpus.cases import CASES
from benchmarks.corpus.playing import Outcome
from benchmarks.results import Row

_HANG_TIMEOUT = 10  # the default
_WINDOW = 36  # gunicorn's default timeout is 30 s
_GAP = 0.5

Column = dict[str, Outcome]


async def _run() -> dict[str, Column]:
    cases = list(CASES.values())

    async def peers(*workers: str) -> dict[str, Column]:
        runs = (servers.under_gunicorn(cases, worker, _HANG_TIMEOUT, _WINDOW, _GAP) for worker in workers)
        return dict(
            zip((f"gunicorn {worker}" for worker in workers), await asyncio.gather(*runs), strict=True)
        )

    ours = await servers.under_supervisor(cases, _HANG_TIMEOUT, _WINDOW, _GAP)
    return {"Ours": ours.outcomes} | await peers("sync", "gthread") | await peers("uvicorn")


def _cell(case: type[Case], outcome: Outcome | None) -> str:
    if outcome is None:
        return "n/a"
    if not (case.hang or outcome.last_pid):
        return "**silent**"
    if not case.hang:
        return "kept" if outcome.last_pid == outcome.first_pid else "**replaced**"
    return f"{outcome.recovery:.1f} s" if outcome.recovery < math.inf else f"**not in {_WINDOW} s**"


def _table(columns: dict[str, Column], hangs: bool) -> Iterator[str]:
    title = "Hang: time until a fresh worker answers" if hangs else "No hang: the serving worker is"
    yield f"| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}"
    for name, case in CASES.items():
        if case.hang == hangs:
            cells = (_cell(case, column.get(name)) for column in columns.values())
            yield f"| {case.__doc__} | {' | '.join(cells)} |"


def hangs() -> Iterator[Row]:
    columns = asyncio.run(_run())
    (folder := stacks.ROOT / "benchmarks/results").mkdir(exist_ok=True)
    (folder / "hangs.md").write_text("\n".join([*_table(columns, True), "", *_table(columns, False), ""]))
    ours = columns.pop("Ours")
    for peer, column in columns.items():
        names = [name for name in column if CASES[name].hang]
        own, theirs = ([min(_WINDOW, side[name].recovery) for name in names] for side in (ours, column))
        yield Row(
            f"{len(names)} hangs at defaults, to a good reply or {_WINDOW} s", "s", own, theirs, peer, 2
        )
