"""The corpus's results, as Markdown. A miss is in bold."""

import math
import re
from collections.abc import Iterable, Iterator

from benchmarks.corpus.hangs.case import Case, Row
from benchmarks.corpus.hangs.playing import Outcome, Play
from benchmarks.corpus.healthy.cases import HEALTHY
from benchmarks.corpus.healthy.playing import Record, differences, flaws

Column = dict[Play, Outcome]
WINDOW = 40  # for how long a hang is watched; gunicorn's default timeout is 30 s
_PROBLEM_SECONDS = 12  # by then, a hang that is not yet cured must show in `problem`, with its line


def _table(head: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    if rows := list(rows):
        yield from (f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))
        yield ""


def _title(case: type, names: bool) -> str:
    return case.__name__ if names else str(case.__doc__)


def _bold_if(is_miss: bool, text: str) -> str:
    return f"**{text}**" if is_miss else text


def _time(seconds: float, limit: float = math.inf) -> str:
    return _bold_if(seconds > limit, f"{seconds:.1f} s") if seconds < math.inf else f"**not in {WINDOW} s**"


def hangs(ours: Column, peers: dict[str, Column], names: bool) -> Iterator[str]:
    def cure(play: Play) -> str:
        outcome, row = ours[play], play.row
        assert row
        if row is Row.NO_CURE and outcome.recovery == math.inf:
            return "not cured"
        return f"{_time(outcome.recovery, row.seconds + outcome.start_ups[-1])} (limit {row.seconds})"

    def problem(outcome: Outcome) -> str:
        if outcome.recovery < _PROBLEM_SECONDS + 1 + outcome.start_ups[-1]:
            return ""
        times = (after for said, after in outcome.problems.items() if re.search(r"\.py:\d+", said))
        return _time(min(times, default=math.inf), _PROBLEM_SECONDS)

    def cells(case: type[Case], row: Row) -> list[str]:
        giving_up, patient = Play(case, False), Play(case, True)
        theirs = (_time(one[giving_up].recovery) if giving_up in one else "n/a" for one in peers.values())
        return [
            _title(case, names),
            row.label,
            cure(giving_up),
            cure(patient),
            problem(ours[patient]),
            *theirs,
        ]

    head = ["Hang: time until a fresh worker answers", "Kind", "Callers give up", "Callers wait"]
    rows = (cells(case, case.row) for case, patient in ours if case.row and patient)
    return _table([*head, "Line in `problem`", *peers], rows)


def lookalikes(ours: Column, peers: dict[str, Column], names: bool) -> Iterator[str]:
    def cell(outcome: Outcome | None) -> str:
        if outcome is None:
            return "n/a"
        if not outcome.last_pid:
            return "**silent**"
        return "kept" if outcome.last_pid == outcome.first_pid else "**replaced**"

    rows = (
        [_title(play.case, names), str(len(outcome.start_ups))]
        + [cell(column.get(play)) for column in (ours, *peers.values())]
        for play, outcome in ours.items()
        if not play.row
    )
    return _table(["No hang: the serving worker is", "Starts", "Ours", *peers], rows)


def healthy(records: dict[str, list[Record]], names: bool) -> Iterator[str]:
    def cells(name: str, usual: Record, *others: Record) -> list[str]:
        case = HEALTHY[name]
        found = [difference for other in others for difference in differences(case, usual, other)]
        verdict = f"**{len(found)} differences**: {found[0][:90]}" if found else "the same"
        if flawed := flaws(case, usual):
            verdict = f"**it fails under its usual server**: {flawed[0][:90]}"
        return [_title(case, names), case.server, str(len(usual.replies)), str(others[-1].starts), verdict]

    rows = (cells(name, *found) for name, found in records.items())
    return _table(["Healthy app", "Beside", "Calls", "Starts", "Replies and side effects"], rows)
