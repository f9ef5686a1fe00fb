"""The corpus at default settings, beside gunicorn and the healthy apps' usual servers."""

import argparse
import asyncio
from collections.abc import Iterator, Sequence

from benchmarks import stacks
from benchmarks.corpus import tables
from benchmarks.corpus.hangs import servers
from benchmarks.corpus.hangs.cases import CASES
from benchmarks.corpus.hangs.playing import Play, plays_of
from benchmarks.corpus.healthy import playing
from benchmarks.corpus.healthy.cases import HEALTHY
from benchmarks.corpus.tables import WINDOW, Column
from benchmarks.results import Row

_HANG_TIMEOUT = 10  # the default
_GAP = 1


def _ours(plays: Sequence[Play]) -> Column:
    return asyncio.run(servers.under_supervisor(plays, _HANG_TIMEOUT, WINDOW, _GAP)).outcomes


def _peers(plays: Sequence[Play]) -> dict[str, Column]:
    """gunicorn never looks at what callers do, so it plays each hang only with those who give up."""
    plays = [play for play in plays if not (play.row and play.patient)]
    return {
        f"gunicorn {worker}": asyncio.run(servers.under_gunicorn(plays, worker, _HANG_TIMEOUT, WINDOW, _GAP))
        for worker in servers.GUNICORN
    }


def _healthy(names: Sequence[str], *others: playing.Server) -> dict[str, list[playing.Record]]:
    cases = [HEALTHY[name] for name in names]
    return asyncio.run(playing.play(cases, _HANG_TIMEOUT, playing.usual_servers, *others))


def hangs() -> Iterator[Row]:
    """For `python -m benchmarks`. It leaves tables of its own."""
    plays = plays_of(CASES.values())
    ours, peers = _ours(plays), _peers(plays)
    lines = [*tables.hangs(ours, peers, names=False), *tables.lookalikes(ours, peers, names=False)]
    lines += tables.healthy(_healthy(list(HEALTHY), playing.supervisor(_HANG_TIMEOUT)), names=False)
    (folder := stacks.ROOT / "benchmarks/results").mkdir(exist_ok=True)
    (folder / "hangs.md").write_text("\n".join(lines))
    for peer, column in peers.items():
        hung = [play for play in column if play.row]
        own, theirs = ([min(WINDOW, side[play].recovery) for play in hung] for side in (ours, column))
        yield Row(f"{len(hung)} hangs at defaults, to a good reply or {WINDOW} s", "s", own, theirs, peer, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="play only cases whose module or name has one of these")
    parser.add_argument("--no-peers", action="store_true", help="leave out gunicorn's runs of the hangs")
    parser.add_argument(
        "--soundness",
        action="store_true",
        help="check the healthy cases themselves: by a second usual run, and a very long hang_timeout",
    )
    options = parser.parse_args()

    def is_chosen(case: type) -> bool:
        full_name = f"{case.__module__}.{case.__name__}".lower()
        return any(word.lower() in full_name for word in options.words or [""])

    plays = [] if options.soundness else plays_of(filter(is_chosen, CASES.values()))
    healthy = [name for name, case in HEALTHY.items() if is_chosen(case)]
    if not (plays or healthy):
        parser.error(f"choose from: {' '.join([*CASES, *HEALTHY])}")
    if plays:
        ours, peers = _ours(plays), {} if options.no_peers else _peers(plays)
        print(*tables.hangs(ours, peers, names=True), *tables.lookalikes(ours, peers, names=True), sep="\n")
    if healthy:
        others = [playing.supervisor(_HANG_TIMEOUT)]
        if options.soundness:
            others = [playing.usual_servers, playing.supervisor(100 * _HANG_TIMEOUT)]
        print(*tables.healthy(_healthy(healthy, *others), names=True), sep="\n")


if __name__ == "__main__":
    main()
