"""Several fronts' schedulers on one ledger, with real locks and a given clock."""

import asyncio
import os
import random
from types import SimpleNamespace

import pytest

from app_protos.errors import CallError
from app_protos.process.memory_files import memory_file
from app_supervisor.keeping.history import Histories
from app_supervisor.keeping.jobs.job_ledger import JobLedger
from app_supervisor.keeping.scheduler import Scheduler
from app_supervisor.routing.admission.locks import Locks

pytestmark = pytest.mark.anyio

START = 1_700_000_040 + 30  # half past a minute, and in the real clock's past


class Host:
    """What the parent keeps, the clock, and all that the fronts have done."""

    def __init__(self, folder):
        self.state_dir, self.now = str(folder), START
        self.histories = Histories(self.state_dir)
        self.records, self.locks = memory_file("jobs"), memory_file("locks")
        self.began, self.incidents, self.fronts = [], [], []

    def close(self):
        for front in list(self.fronts):
            front.die()
        os.close(self.records)
        os.close(self.locks)


class Front:
    """A scheduler, and the keeper of its one job."""

    def __init__(self, host):
        self.host, self.run = host, None
        self._locks = os.open(f"/proc/self/fd/{host.locks}", os.O_RDWR)
        self.view = SimpleNamespace(
            closed=False, settings=SimpleNamespace(schedule="* * * * *", timezone="UTC")
        )
        self.ledger = JobLedger(host.records, Locks(self._locks), host.state_dir)
        self.scheduler = Scheduler(
            self.ledger, lambda: {"job": self}, host.incidents.append, host.histories, lambda: host.now
        )
        host.fronts.append(self)

    def run_job(self):
        assert not any(front.run for front in self.host.fronts), "two runs overlap"
        self.host.began.append(self.host.now)
        self.run = asyncio.get_running_loop().create_future()
        return self.run

    def stop(self):
        self.run.set_result("was stopped")
        self.run = None

    async def finish(self, error=""):
        self.run.set_result(error)
        self.run = None
        await asyncio.sleep(0)

    def die(self):
        os.close(self._locks)
        self.host.fronts.remove(self)

    def tick(self, seconds=0):
        self.host.now += seconds
        assert self.scheduler.tick()
        return self.ledger.job("job")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def new_host(tmp_path):
    hosts = []
    yield lambda: hosts.append(Host(tmp_path)) or hosts[-1]
    for host in hosts:
        host.close()


@pytest.mark.parametrize("seed", range(2))
async def test_each_time_is_run_or_skipped_once_through_upgrades_and_losses(new_host, seed, caplog):
    dice, host, lost = random.Random(seed), new_host(), 0
    Front(host).tick()
    for _ in range(600):
        host.now += dice.uniform(0, 20)
        front, luck = dice.choice(host.fronts), dice.random()
        if luck < 0.1 and len(host.fronts) < 3:
            Front(host)  # for a while, both schedule
        elif luck < 0.2 and front is not host.fronts[-1]:
            front.scheduler.close()
        elif luck < 0.3:
            lost += bool(front.run)
            if front is host.fronts[-1]:
                Front(host)
            front.die()
        elif luck < 0.5 and front.run:
            await front.finish()
        for front in dice.sample(host.fronts, len(host.fronts)):
            front.tick()
    skipped = caplog.text.count("is still running")
    assert len({began // 60 for began in host.began}) == len(host.began)
    assert len(host.began) + skipped == host.now // 60 - START // 60
    assert [incident.reason for incident in host.incidents] == ["job_failed"] * lost
    assert lost and skipped


async def test_a_later_front_sees_and_can_stop_an_earlier_ones_run(new_host):
    old, new = Front(host := new_host()), Front(host)
    await old.scheduler.run_now("job")
    old.scheduler.close()
    assert new.tick().last_run.result == "running"
    with pytest.raises(CallError, match="runs never overlap"):
        await new.scheduler.run_now("job")
    new.view.closed = True
    new.tick()
    old.tick()
    await asyncio.sleep(0)
    assert [(one.result, one.summary) for one in host.histories.of("job").recent] == [
        ("failed", "was stopped")
    ]
    assert (new.tick().failure, new.tick().next_run) == ("was stopped", 0)


async def test_a_front_waits_while_another_edits(new_host):
    one, other = Front(host := new_host()), Front(host)
    with one.ledger.edit():
        assert not other.scheduler.tick()
    assert other.scheduler.tick()


async def test_a_full_start_knows_the_last_runs_and_skips_what_it_missed(new_host, caplog):
    front = Front(new_host())
    front.tick()
    front.tick(30)
    await front.finish()
    front.tick(60)
    await front.scheduler.flush()
    front = Front(host := new_host())
    record = front.tick(600)
    assert (record.last_success, record.next_run, host.began) == (START + 30, START + 630, [])
    assert record.last_run.result == "failed" and len(host.incidents) == 1
    assert "skipped the run of 2023-11-14T22:17:00.000Z, and any since" in caplog.text


async def test_jobs_run_though_the_copy_can_be_neither_read_nor_written(new_host, tmp_path, caplog):
    (tmp_path / "jobs.json").mkdir()
    front = Front(host := new_host())
    front.tick()
    front.tick(30)
    await front.finish()
    await front.scheduler.flush()
    front.die()
    assert (Front(host).tick().last_success, host.began) == (START + 30, [START + 30])
    assert "can't be read" in caplog.text and "is only in memory" in caplog.text
    await host.fronts[0].scheduler.flush()
    assert not list(tmp_path.glob("*.part"))
    (tmp_path / "jobs.json").rmdir()
    await host.fronts[0].scheduler.flush()
    assert Front(new_host()).tick().last_success == START + 30
