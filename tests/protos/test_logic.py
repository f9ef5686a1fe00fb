"""The pure parts: verdicts, the link's framing and the slate."""

import asyncio
import os
import random
import tempfile

import pytest

from app_protos.link_pb2 import DATA
from app_protos.transport.link import Link
from app_protos.transport.slate import Slate
from app_supervisor.config.settings import AppSettings
from app_supervisor.detection.clock import Clock
from app_supervisor.detection.verdicts import Facts, judge
from app_supervisor.processes.children.memory import cgroup_limit
from app_supervisor.routing.app_queue import AppQueue
from app_supervisor.routing.calls.call import Call, Kind
from app_supervisor.routing.figures import Figures

SETTINGS = AppSettings.model_validate({"app": "a:b", "max_memory": 100}, context=".")


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Facts(silent=9.9, wedged=9.9, key_blocked=9.9, oldest_strand=299, memory=100), None),
        (Facts(silent=10, has_wanted_call=True), ("unresponsive", True)),
        (Facts(silent=10, using_cpu=True), ("unresponsive", True)),
        (Facts(silent=59, using_cpu=True, has_wanted_call=True), ("unresponsive", False)),
        (Facts(silent=60, using_cpu=True, has_wanted_call=True), ("unresponsive", True)),
        (Facts(wedged=10), ("stranded", False)),
        (Facts(wedged=10, oldest_strand=300, left_to_trial=True), None),
        (Facts(overdue_background="poll is late"), ("stalled", False)),
        (Facts(key_blocked=10), ("stranded", False)),
        (Facts(oldest_strand=300), ("stranded", False)),
        (Facts(wedged=30, silent=10), ("unresponsive", True)),
        (Facts(memory=101), ("memory", True)),
        (Facts(memory=101, has_wanted_call=True), ("memory", False)),
        (Facts(memory=101, has_wanted_call=True, over_memory=2), ("memory", True)),
        (Facts(memory=200, has_wanted_call=True, silent=11, using_cpu=True), ("memory", True)),
    ],
)
def test_verdicts(facts, expected):
    verdict = judge(facts, SETTINGS)
    assert (verdict and (verdict.reason, verdict.kill)) == expected


def test_the_clock_leaves_out_the_time_that_the_front_was_frozen():
    clock = Clock(100)
    for now in (101, 102, 200, 201):
        clock.advance(now, expected=1)
    assert [clock.since(then) for then in (0, 100, 150, 200.5, 300)] == [0, 4, 1, 0.5, 0]


def test_a_busy_front_is_not_a_frozen_one():
    clock = Clock(100)
    clock.advance(105, expected=0.1, worked=3)
    assert clock.since(100) == 5


@pytest.mark.parametrize("seed", range(5))
def test_each_calls_frames_cross_the_link_whole_and_in_order(seed):
    dice = random.Random(seed)
    sizes = [0, 1, 1000, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 3 << 20]
    sent = [(dice.randrange(1, 4), number, dice.randbytes(dice.choice(sizes))) for number in range(25)]

    async def main():
        received, wire, batches = asyncio.Queue(), asyncio.Queue(), []

        async def write(batch):
            batches.append(len(batch))
            wire.put_nowait(batch)

        sender, receiver = (
            Link(None),
            Link(lambda frame, payload: received.put_nowait((frame.call, frame.size, payload))),
        )
        tasks = [
            asyncio.create_task(sender.run(asyncio.Event().wait, write)),
            asyncio.create_task(receiver.run(wire.get, None)),
        ]
        for call, number, payload in sent:
            sender.send(call, DATA, payload, size=number)
            if dice.random() < 0.3:
                await asyncio.sleep(0)
        frames = [await received.get() for _ in sent]
        for task in tasks:
            task.cancel()
        assert max(batches) < 3.1 * (1 << 18)
        return frames

    assert sorted(asyncio.run(main()), key=lambda frame: frame[0]) == sorted(sent)


def test_the_slate_knows_what_started():
    with tempfile.TemporaryFile() as file:
        front, worker = Slate.create(file.fileno(), 2), Slate(file.fileno())
    assert worker.mark_started(1, 7)
    assert (front.answer(1, 7), front.answer(1, 8), front.answer(0, 7)) == (b"", None, None)
    worker.keep_answer(1, 7, b"answer")
    assert front.answer(1, 7) == b"answer"
    front.stop_new_calls()
    assert (worker.mark_started(0, 9), front.answer(0, 9)) == (False, None)


def test_latency_is_estimated_from_the_buckets():
    figures = Figures()
    for seconds in [0.002] * 98 + [0.3, 1000]:
        figures.tally("h").add("ok" if seconds < 1 else "deadline_exceeded", seconds)
    sample, _ = figures.last_minute()
    assert (sample.calls, sample.errors, sample.latency(0.99), sample.latency(1)) == (100, 1, 0.5, 300)
    assert 0.001 < sample.latency(0.5) < 0.0025


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/b/memory.max": "max\n",
                "sys/fs/cgroup/a/memory.max": "500\n",
            },
            500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/x\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "700\n",
            },
            700,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
            },
            None,
        ),
    ],
)
def test_the_cgroups_limit(tmp_path, files, limit):
    for name, text in files.items():
        os.makedirs((tmp_path / name).parent, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limit(tmp_path) == limit


def test_refusals_come_at_once_until_they_are_a_flood():
    route = AppQueue("one", AppSettings.model_validate({"app": "a:b"}, context="."))
    route.admission.closed = "is stopped"

    def pauses(count, now):
        calls = [Call(Kind.UNARY, "handler", b"", b"") for _ in range(count)]
        for call in calls:
            call.arrived = now
            route.submit(call)
        assert {call.error.reason for call in calls} == {"app_unavailable"}
        return [call.pause for call in calls]

    burst = pauses(2000, now=100)
    assert not any(burst[:999]) and all(0 < pause <= 0.1 for pause in burst[1000:])
    assert not any(pauses(99, now=101))
