"""Pools, strands and caps: first in one process, then as an operator sees them."""

import asyncio
import contextvars
import gc
import itertools
import logging
import random
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from app_worker import App, ResourceExhaustedError, run_in_thread
from app_worker.threads.loop import Loop
from app_worker.threads.pool import Pools
from harness import alive, background, eventually, failure


def run(main, threads=2, widths=None, max_offloads=0):
    loop = Loop(Pools("test", threads, widths or {}, max_offloads))
    try:
        return loop.run_until_complete(main())
    finally:
        loop.pools.shut_down()
        loop.close()


def figures(name="default"):
    (pool,) = [pool for pool in asyncio.get_running_loop().pools.ledger.report().pools if pool.name == name]
    return pool.busy, pool.queued, pool.stranded


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_a_pool_names_its_threads_and_passes_context_and_keywords():
    pool, variable = App().pool("db", threads=1), contextvars.ContextVar("variable")

    def work(**keywords):
        return threading.current_thread().name, variable.get(), keywords

    async def main():
        variable.set("mine")
        assert pool.threads_here().width == 5
        return await pool.run(work, func=1, timeout=2)

    assert run(main, widths={"db": 5}) == ("test-db-0", "mine", {"func": 1, "timeout": 2})


def test_a_strand_keeps_its_slot_and_queued_work_never_starts(caplog):
    gate, started = threading.Event(), []

    def query(secret):
        started.append(secret)
        gate.wait()

    async def main():
        tasks = [asyncio.create_task(run_in_thread(query, f"secret{n}")) for n in range(3)]
        await until(lambda: len(started) == 2)
        assert figures() == (2, 1, 0)
        for task in tasks:
            task.cancel()
        assert figures() == (2, 0, 2)
        gate.set()
        await until(lambda: figures() == (0, 0, 0) and len(caplog.records) == 4)

    caplog.set_level(logging.INFO, "app_worker")
    run(main)
    assert len(started) == 2
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "INFO", "INFO"]
    assert "query" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("calls", [2, 3])
def test_a_full_pool_is_wedged_only_if_work_waited_even_if_that_gave_up_first(calls):
    gate, started = threading.Event(), []

    async def main():
        tasks = [
            asyncio.create_task(run_in_thread(lambda: started.append(1) or gate.wait())) for _ in range(calls)
        ]
        await until(lambda: len(started) == 2)
        assert figures() == (2, calls - 2, 0)
        for task in reversed(tasks):
            task.cancel()
        return asyncio.get_running_loop().pools.ledger.report().wedged_since

    assert bool(run(main)) == (calls == 3)
    gate.set()


@pytest.mark.parametrize("seed", range(40))
def test_the_counts_return_to_zero_whatever_the_order(seed):
    dice = random.Random(seed)
    width, cap = dice.randint(1, 4), dice.choice([0, 3, 6])
    gates, tasks, started, unwanted = [], [], set(), set()

    def work(number):
        started.add(number)
        gates[number].wait()
        if number % 5 == 0:
            raise ValueError

    async def main():
        threads = asyncio.get_running_loop().pools.threads_of(pool := App().pool("p", width))
        for _ in range(150):
            step = (
                dice.choice(["submit", "submit", "cancel", "finish", "race", "turn"]) if tasks else "submit"
            )
            number = dice.randrange(max(0, len(tasks) - 6), len(tasks) or 1)
            if step == "submit":
                gates.append(threading.Event())
                tasks.append(asyncio.create_task(pool.run(work, len(tasks))))
            if step in ("finish", "race"):
                gates[number].set()
            if step in ("cancel", "race"):
                with threads.ledger.lock:
                    if any(job.work[2] == (number,) for job in threads._tally.queued):
                        unwanted.add(number)
                    tasks[number].cancel()
            if step == "turn":
                await asyncio.sleep(dice.choice([0, 0.001]))
            busy, queued, stranded = figures("p")
            assert stranded <= busy <= width
            assert not cap or busy + queued <= cap
        for gate in gates:
            gate.set()
        await asyncio.gather(*tasks, return_exceptions=True)
        await until(lambda: figures("p") == (0, 0, 0))
        assert threads.ledger.offloads == 0

    run(main, max_offloads=cap)
    assert not started & unwanted


def test_a_submit_that_fails_leaks_nothing(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def main():
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            patch.setattr(threading.Thread, "start", refuse)
            await run_in_thread(int)
        assert figures() == (0, 0, 0)
        assert await run_in_thread(int) == 0

    run(main, max_offloads=1)


def test_one_past_max_offloads_fails_at_once_and_map_stays_within_it():
    gate, pool = threading.Event(), App().pool("p", threads=8)

    async def main():
        held = [asyncio.create_task(run_in_thread(gate.wait)) for _ in range(3)]
        await asyncio.sleep(0)
        assert figures() == (2, 1, 0)
        with pytest.raises(ResourceExhaustedError) as raised:
            await pool.run(int)
        assert (raised.value.resource, raised.value.limit, raised.value.retryable) == (
            "offload_threads",
            3,
            True,
        )
        gate.set()
        await asyncio.gather(*held)

        async def collect():
            return [item async for item in pool.map(str, range(340))]

        assert await asyncio.gather(collect(), collect()) == [list(map(str, range(340)))] * 2

    run(main, max_offloads=3)


def test_map_keeps_order_and_holds_only_the_work_in_flight():
    pool, taken = App().pool("p", threads=4), itertools.count()

    def slow_at_first(number):
        time.sleep(0.01 * (number < 2))
        return bytes(1000), number

    async def main():
        expected = itertools.count()
        async for _, number in pool.map(slow_at_first, (next(taken) for _ in range(10_000))):
            assert number == next(expected)
        peak = tracemalloc.get_traced_memory()[1]
        async for _ in (endless := pool.map(int, taken)):
            break
        await endless.aclose()
        await until(lambda: figures("p") == (0, 0, 0))
        return peak

    gc.collect()
    tracemalloc.start()
    try:
        assert run(main) < 1 << 20
    finally:
        tracemalloc.stop()
    assert next(taken) < 10_020


@pytest.mark.parametrize("ours", [True, False])
def test_names_resolve_while_every_thread_is_busy_but_not_in_plain_asyncio(ours):
    gate = threading.Event()

    async def main():
        if not ours:
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        stuck = [asyncio.create_task(asyncio.to_thread(gate.wait)) for _ in range(50)]
        await asyncio.sleep(0)
        with socket.create_server(("127.0.0.1", 0)) as server:
            connecting = asyncio.create_task(asyncio.open_connection("localhost", server.getsockname()[1]))
            resolving = asyncio.create_task(asyncio.get_running_loop().getaddrinfo("localhost", 80))
            _, pending = await asyncio.wait([connecting, resolving], timeout=30 if ours else 0.5)
            gate.set()
            (await connecting)[1].close()
        await asyncio.gather(resolving, *stuck)
        return len(pending)

    assert (run(main) if ours else asyncio.run(main())) == (0 if ours else 2)


def test_shutting_down_cancels_queued_work_and_waits_for_no_thread():
    gate, started = threading.Event(), []

    async def main():
        tasks = [
            asyncio.create_task(run_in_thread(lambda: (started.append(1), gate.wait()))) for _ in range(3)
        ]
        await until(lambda: len(started) == 2)
        asyncio.get_running_loop().pools.shut_down()
        await until(tasks[2].cancelled)
        gate.set()
        await asyncio.gather(*tasks[:2])

    run(main)
    assert len(started) == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "pool"),
    [
        ("pool", "driver"),
        ("to_thread", "default"),
        ("executor", "library"),
        ("submit", "library"),
        ("anyio", "anyio"),
    ],
)
def test_a_strand_is_shown_until_it_returns(pair, how, pool):
    s = pair()
    s.call("one", "in_background", "background")
    s.strand(1, handler="offload", request={"how": how, "gate": "stuck"})
    assert s.metric("supervisor_offload_stranded_threads", app="one", pool=pool) == 1
    assert s.metric("supervisor_offload_stranded_threads") == 1
    assert f"pool {pool}: " in s.cli("status").stdout
    s.open_gate("stuck")
    eventually(lambda: s.metric("supervisor_offload_stranded_threads", app="one", pool=pool) == 0)
    eventually(lambda: "wait_at returned after" in s.log())
    assert s.log().count("wait_at is stranded") == 1


@pytest.mark.long
def test_heartbeats_show_in_status_and_keep_a_call_alive(pair):
    s = pair()
    call = background(s.call, "one", "report", "gate")
    eventually(lambda: any(call["age_seconds"] > 1.5 for call in s.app("one")["progress"]))
    assert '{"done": 7}' in s.cli("status").stdout
    s.open_gate("gate")
    assert call.result() == "finished"


def test_a_quiet_thread_is_stranded_and_its_next_heartbeat_raises(pair):
    s = pair()
    error = failure(s.call, "one", "report_then_stall", "gate")
    assert (error.reason, "progress_timeout" in error.message) == ("deadline_exceeded", True)
    eventually(lambda: s.app("one")["stranded"] == 1)
    s.open_gate("gate")
    s.noted("ended")
    eventually(lambda: s.app("one")["stranded"] == 0)


@pytest.mark.long
def test_a_blocked_loop_logs_its_line_once_and_a_useless_cap_is_pointed_out(pair):
    s = pair("max_offloads = 11")
    call = background(s.call, "one", "block", "gate")
    eventually(lambda: s.app("one")["silent_seconds"] > 2.5)
    s.open_gate("gate")
    assert call.result()
    eventually(lambda: "the loop has been blocked for over a second in scratch.py" in s.log())
    assert s.log().count("the loop has been blocked") == 1
    assert "max_offloads (11) exceeds the pools' total width (10)" in s.log()


def test_run_in_process(pair):
    s = pair(app="forking")
    worker = s.app("one")["pid"]
    assert s.call("one", "in_process", {"do": "square"}) == 49
    kept = background(s.call, "one", "in_process", {"do": "stay", "name": "kept"})
    cancelled = s.begin("one", "in_process", {"do": "stay", "name": "cancelled"})
    (survivor,), (victim,) = s.noted("kept"), s.noted("cancelled")
    cancelled.cancel()
    eventually(lambda: not alive(int(victim)))
    for do, message in [
        ("die", "ProcessDiedError"),
        ("raise", "ValueError"),
        ("unpicklable", "can't pickle square"),
    ]:
        assert message in failure(s.call, "one", "in_process", {"do": do}).message
    assert (alive(int(survivor)), kept.done(), s.app("one")["pid"]) == (True, False, worker)


@pytest.mark.long
def test_handlers_may_use_processes_and_grpc_of_their_own(pair):
    s = pair(app="forking")
    assert s.call("one", "exit_codes") == [3] * 100
    for method in ("fork", "forkserver", "spawn"):
        assert s.call("one", "squares", method) == [0, 1, 4, 9]
    assert s.call("one", "own_grpc", s.listeners["grpc"]) == ["0801", "0801"]
    assert s.app("one")["restarts"] == 0
