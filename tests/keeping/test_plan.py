"""A keeper's decisions, with no process and no clock: examples, then random runs that check every step."""

import random
from dataclasses import replace

import pytest

from app_supervisor.config.kinds import AppKind
from app_supervisor.keeping.checks.scaling import Load, Scaler
from app_supervisor.keeping.plan import (
    actions,
    deploy_requests,
    deploys,
    following,
    modes,
    runs,
    worker_events,
)
from app_supervisor.keeping.plan.app_state import Canary, Deploy, Mode, Release, State, WorkerPhase, backoff
from app_supervisor.keeping.plan.decide import next_timer, on_timer
from harness import ROOT
from planning import COMMAND, JOB, MIGRATING, Run, ready, settings


def test_a_recovery_runs_the_code_that_was_serving_even_while_a_deploy_fails():
    run = ready()
    reply = run.restart(threads=3)
    run.tell(worker_events.on_lost, 1, "crashed")
    deploy, recovery = run.app.in_phase(WorkerPhase.STARTING)
    assert (deploy.release.code, recovery.release.code) == (None, "code of 1")
    run.failed(deploy.number)
    run.settle()
    assert (run.answers[reply], run.app.state, run.app.release.settings.threads) == ("broken", State.READY, 8)


def test_a_deploy_proves_one_worker_before_it_starts_the_rest():
    run = ready(workers=3)
    reply = run.restart()
    assert (run.numbers(WorkerPhase.SERVING), run.numbers(WorkerPhase.STARTING)) == ([1, 2, 3], [4])
    run.started(4)
    assert (len(run.numbers(WorkerPhase.SERVING)), run.numbers(WorkerPhase.STARTING)) == (3, [5, 6])
    assert reply not in run.answers
    assert (run.settle().numbers(WorkerPhase.SERVING), run.answers[reply]) == ([4, 5, 6], "")


def test_force_belongs_to_its_own_restart():
    run = ready()
    run.restart(force=True)
    run.restart()
    run.started(2)
    assert run.numbers(WorkerPhase.ENDING) == [1]
    run.started(3)
    assert run.numbers(WorkerPhase.DRAINING) == [2]


def test_waking_does_not_undo_a_stop():
    run = ready()
    reply = run.ask(modes.on_stop, "is stopped")
    run.ask(modes.on_wake)
    assert (run.settle().app.state, run.answers[reply]) == (State.STOPPED, "")


def test_a_trial_becomes_the_replacement():
    run = ready()
    run.tell(modes.on_worker_count, 1, trial=True)
    run.started(2)
    run.tell(worker_events.on_unfit, 1, "stalled")
    assert (run.numbers(WorkerPhase.SERVING), run.numbers(WorkerPhase.DRAINING), run.app.launched) == (
        [2],
        [1],
        2,
    )
    assert run.restarts == {"stalled": 1}


def test_recoveries_wait_for_room_rather_than_end_a_drain():
    run = ready()
    for number in range(1, 5):
        run.tell(worker_events.on_unfit, number, "stranded")
        run.started(number + 1)
    run.tell(worker_events.on_unfit, 5, "stranded")
    assert (run.numbers(WorkerPhase.DRAINING), run.numbers(WorkerPhase.STARTING, WorkerPhase.ENDING)) == (
        [1, 2, 3, 4],
        [],
    )
    run.tell(worker_events.on_lost, 5, "crashed")
    assert run.numbers(WorkerPhase.STARTING) == [6]


APPS = [{}, {"threads": 2}, {"workers": 3}, {"workers": "1-4"}, {"exclusive": True}]
DEPLOYS = [{}, {"workers": 3}, MIGRATING, {**MIGRATING, "workers": 2}, {**MIGRATING, "exclusive": True}]
COMMANDS = [COMMAND, {**COMMAND, "workers": 3}, {**COMMAND, **MIGRATING, "workers": 2}]
PARTS = [{**keys, "part_of": "shop"} for keys in (COMMAND, JOB, MIGRATING)]
# The settings that one run may go between.
FAMILIES = [APPS, APPS, DEPLOYS, DEPLOYS, COMMANDS, [JOB], PARTS, [*DEPLOYS, *COMMANDS, JOB, JOB, *PARTS]]
WORKING = (WorkerPhase.SERVING, WorkerPhase.TRIAL, WorkerPhase.CANARY, WorkerPhase.DRAINING)


def random_step(run, dice, versions):
    """Returns whether it was an order to kill."""
    starting, serving = run.numbers(WorkerPhase.STARTING), run.numbers(WorkerPhase.SERVING)
    living, ending = run.numbers(*WORKING), run.numbers(WorkerPhase.DRAINING, WorkerPhase.ENDING)
    force, pick = dice.random() < 0.2, dice.choice
    either, keys, error = pick([True, False]), pick(versions), pick(["", "", "no"])
    is_part, is_job = run.app.release.settings.part_of, run.app.release.is_job
    place = None if force and not run.app.followed else f"release {run.now}"
    deploy, is_patient = Deploy(Release(settings(**keys)), "operator"), not (error or force)
    killing = [
        (2, True, lambda: run.ask(deploy_requests.on_restart, replace(deploy, force=force))),
        (0.7, True, lambda: run.ask(modes.on_stop, "is stopped", force, either, patient=is_patient)),
        (2, living, lambda: run.tell(worker_events.on_lost, pick(living), "crashed")),
    ]
    steps = [
        *killing,
        (2, True, lambda: run.ask(modes.on_start, lazily=force and not is_job)),
        (1, True, lambda: run.ask(modes.on_wake)),
        (1, True, lambda: run.ask(deploy_requests.on_restart, deploy, only_if_started=True)),
        (1, not is_job, lambda: run.tell(modes.on_idle_timeout)),
        (1, not is_job, lambda: run.tell(modes.on_address_freed)),
        (1, True, lambda: run.tell(pick([modes.on_all_started, on_timer]))),
        (2, True, lambda: run.tell(modes.on_worker_count, dice.randint(1, 4), either)),
        (8, starting, lambda: run.started(pick(starting))),
        (1, starting, lambda: run.tell(worker_events.on_same_code, pick(starting))),
        (3, starting, lambda: run.failed(pick(starting))),
        (2, serving, lambda: run.tell(worker_events.on_unfit, pick(serving), "stalled", urgent=force)),
        (1, serving and not is_job, lambda: run.tell(worker_events.on_unfit, pick(serving), "recycled")),
        (5, ending, lambda: run.tell(worker_events.on_gone, pick(ending))),
        (6, run.app.preparing, lambda: run.prepared(error)),
        (4, run.app.state is State.READY, lambda: run.restart(canary=Canary(pick([10, 60]), 120), **keys)),
        (2, run.app.canary, lambda: run.tell(deploys.on_canary_ended, error)),
        (0.5, True, lambda: run.ask(deploy_requests.on_call_off_canary)),
        (2, True, lambda: run.ask(deploy_requests.on_roll_back, with_app=bool(is_part))),
        (4, is_job, lambda: run.ask(runs.on_run)),
        (1, True, lambda: run.tell(following.on_follow, place, "" if place else error)),
        (1, is_part, lambda: run.tell(following.on_app_deployed)),
    ]
    weights = [weight * bool(possible) for weight, possible, _ in steps]
    (index,) = dice.choices(range(len(steps)), weights)
    steps[index][2]()
    return index == 2 or (force and index < 2)


def check_workers(before, app, may_kill):
    workers = app.workers.values()
    assert not any(worker.release.settings.exclusive for worker in workers) or len(workers) == 1
    assert len({worker.release.settings.kind for worker in workers}) <= 1
    assert sum(not worker.release.code for worker in app.in_phase(WorkerPhase.STARTING)) <= 1
    assert len(app.in_phase(WorkerPhase.SERVING)) <= app.count
    assert sum(worker.for_trial for worker in app.in_phase(WorkerPhase.STARTING, WorkerPhase.TRIAL)) <= 1
    assert sum(bool(worker.run) for worker in workers) <= 1
    is_forced = any(
        deploy and deploy.force for deploy in (app.next_deploy, before.next_deploy, before.deploy)
    )
    for worker in workers:
        old, keys = before.workers.get(worker.number), worker.release.settings
        if old is None:  # only a deploy, or an app with no code yet, reads the disk
            assert worker.deploy or worker.release is app.release or worker in app.canary_workers
            assert not worker.release.needs_preparing
            assert not keys.part_of or worker.release.code or worker.release.location
            assert keys.kind is not AppKind.COMMAND or len(workers) <= app.count
        elif worker.phase is WorkerPhase.ENDING and old.phase in WORKING:
            assert may_kill or worker.forced or is_forced
        elif worker.run and worker.phase is WorkerPhase.DRAINING and old.phase is not worker.phase:
            assert app.mode is Mode.STOPPED or worker.unfit


def check_deploys(run, before):
    """Deploys never overlap, and only one that succeeds changes the code that serves."""
    app = run.app
    marks = [type(one) for one in run.actions if isinstance(one, actions.DeployBegan | actions.DeployEnded)]
    began, ended = actions.DeployBegan, actions.DeployEnded
    assert marks == [began, ended] * (len(marks) // 2) + [began] * bool(app.deploy)
    assert all(worker in app.canary_workers for worker in app.in_phase(WorkerPhase.CANARY))
    if before.release.code and app.mode is Mode.RUNNING and app.release.code != before.release.code:
        assert not run.did(actions.DeployEnded)[-1].error
    assert not (app.preparing and app.preparing.code)


@pytest.mark.parametrize("seed", range(80))
def test_the_rules_hold_through_any_commands_exits_and_failed_starts(seed):
    dice, versions = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    run = Run(**dice.choice(versions))
    for _ in range(250):
        before = run.app
        run.now += dice.choice([0, 0, 0.05, 2, 40])
        may_kill = random_step(run, dice, versions)
        app = run.app
        check_workers(before, app, may_kill)
        check_deploys(run, before)
        takes_turns = app.is_exclusive or app.release.settings.kind is not AppKind.APP
        if (
            app.mode is Mode.RUNNING
            and before.in_phase(WorkerPhase.SERVING)
            and not (may_kill or takes_turns)
        ):
            assert app.in_phase(WorkerPhase.SERVING)
        is_waiting = app.workers or app.preparing or app.release.is_job
        is_waiting = is_waiting or (app.newest_settings.part_of and not app.followed)
        if app.mode is Mode.RUNNING and not is_waiting:  # it never gives up
            assert next_timer(app, run.now) < float("inf")

    run.tell(following.on_follow, "last release")
    run.tell(modes.on_worker_count, run.app.count, trial=False)
    app = run.settle().app
    assert len(run.answers) == run.asked
    assert app.state in (State.READY, State.IDLE, State.STOPPED, State.SCHEDULED)
    assert len(app.workers) == len(app.fit) == (app.count if app.state is State.READY else 0)


def test_the_architecture_page_has_every_state():
    page = (ROOT / "docs/architecture.md").read_text()
    assert all(f"| `{name}` |" in page for name in (*State, *WorkerPhase))


def test_back_off_doubles_to_its_limit():
    assert [backoff(n, 5) for n in (0, 1, 2, 3, 7, 10_000)] == [0, 0.1, 0.2, 0.4, 5, 5]


@pytest.mark.parametrize("demand", [0.1, 0.7, 0.9, 1.1, 1.5, 1.7, 2.5, 9])
def test_a_range_settles_under_any_steady_load(demand):
    scaler, count, changes = Scaler(), 1, []
    for tick in range(1, 800):
        wanted = demand if tick < 400 else 0
        load = Load(min(wanted, count), calls_wait=wanted > 0.8 * count)
        advised = max(1, min(4, scaler.advise(count, load, now=tick / 4)))
        changes += [(tick, advised - count)] * (advised != count)
        count = advised
    assert all(change == (1 if tick < 400 else -1) for tick, change in changes)
    assert (count, bool(changes)) == (1, demand > 0.8)
    assert not changes or changes[0][0] <= 4
