"""The history on disk, with a `Histories` for each front."""

import asyncio
import time

import pytest

from app_supervisor.keeping.history import KEPT, EntryKind, Histories, HistoryEntry


def stored(folder, app="shop"):
    """What a front that starts now reads."""
    return asyncio.run(Histories(str(folder)).of(app).read())


def flush(*fronts):
    for front in fronts:
        asyncio.run(front.flush())


def test_an_entry_reaches_a_later_front_whole_and_as_last_recorded(tmp_path):
    front = Histories(str(tmp_path))
    entry = front.of("shop").record(
        HistoryEntry(EntryKind.PROBLEM, "é \udc80 <b>", ended=None, routes=("GET /a",))
    )
    flush(front)
    entry.end()
    front.of("shop").record(entry)
    flush(front)
    assert stored(tmp_path) == (entry,)
    assert asyncio.run(Histories(str(tmp_path)).apps()) == ["shop"]


def test_two_fronts_that_write_at_once_lose_nothing(tmp_path):
    fronts = [Histories(str(tmp_path)), Histories(str(tmp_path))]
    for number in range(KEPT):
        fronts[number % 2].of("shop").record(HistoryEntry(EntryKind.JOB, str(number), time=number))
    flush(*fronts)
    assert [one.summary for one in stored(tmp_path)] == list(map(str, range(KEPT)))


def test_a_busy_job_pushes_out_only_its_own_successes(tmp_path):
    front = Histories(str(tmp_path))
    history = front.of("shop")
    rare = [
        history.record(HistoryEntry(EntryKind.DEPLOY)),
        history.record(HistoryEntry(EntryKind.JOB, result="failed")),
    ]
    runs = [history.record(HistoryEntry(EntryKind.JOB, result="succeeded")) for _ in range(3 * KEPT)]
    flush(front)
    assert stored(tmp_path) == history.recent == (*rare, *runs[-KEPT:])


def test_what_a_lost_front_left_open_ends_when_the_next_one_begins(tmp_path):
    lost = Histories(str(tmp_path))
    lost.of("shop").record(HistoryEntry(EntryKind.TRIAL, ended=None))
    flush(lost)
    (entry,) = stored(tmp_path)
    assert entry.result == "interrupted" and entry.time < entry.ended <= time.time()


def test_a_disk_that_refuses_is_reported_once_and_catches_up(tmp_path, caplog):
    (tmp_path / "history").mkdir()
    (tmp_path / "history/draft").symlink_to("/dev/full")
    front = Histories(str(tmp_path))
    entries = tuple(front.of("shop").record(HistoryEntry(kind)) for kind in (EntryKind.STOP, EntryKind.START))
    flush(front)
    assert asyncio.run(front.of("shop").read()) == entries and not stored(tmp_path)
    assert caplog.text.count("history is only in memory") == 1
    (tmp_path / "history/draft").unlink()
    flush(front)
    assert stored(tmp_path) == entries


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[{", b"3", b'[{"kind": "job", "time": "soon"}]'])
def test_a_damaged_file_is_replaced(tmp_path, damage):
    (tmp_path / "history").mkdir()
    (tmp_path / "history/shop.json").write_bytes(damage)
    front = Histories(str(tmp_path))
    entry = front.of("shop").record(HistoryEntry(EntryKind.STOP))
    flush(front)
    assert stored(tmp_path) == (entry,)
