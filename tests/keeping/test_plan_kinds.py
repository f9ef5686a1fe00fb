"""Examples of a keeper's decisions for commands, jobs and parts, and for each step of a deploy."""

import math

from app_supervisor.keeping.plan import (
    actions,
    deploy_requests,
    deploys,
    following,
    modes,
    runs,
    worker_events,
)
from app_supervisor.keeping.plan.app_state import Canary, State, WorkerPhase
from app_supervisor.keeping.plan.decide import on_timer
from planning import COMMAND, JOB, MIGRATING, Run, ready

STARTING, SERVING, _, CANARY, DRAINING, ENDING = WorkerPhase
TENTH = Canary(10, 120)


def phases(run):
    return {number: worker.phase for number, worker in run.app.workers.items()}


def test_a_commands_processes_are_restarted_one_at_a_time_and_each_stops_first():
    run = ready(**COMMAND, workers=2)
    reply = run.restart()
    assert phases(run) == {1: SERVING, 2: DRAINING}
    assert run.app.workers[2].cutoff == run.now + 30
    run.tell(worker_events.on_gone, 2)
    assert phases(run) == {1: SERVING, 3: STARTING}
    run.started(3)
    assert (phases(run), reply in run.answers) == ({1: DRAINING, 3: SERVING}, False)
    assert (phases(run.settle()), run.answers[reply]) == ({3: SERVING, 4: SERVING}, "")


def test_a_crashed_command_starts_again_as_soon_as_its_tree_is_gone():
    run = ready(**COMMAND)
    run.tell(worker_events.on_lost, 1, "crashed")
    assert phases(run) == {1: ENDING}
    run.tell(worker_events.on_gone, 1)
    assert (phases(run), run.app.workers[2].release.code) == ({2: STARTING}, "code of 1")


def test_a_command_that_is_still_starting_is_stopped_gracefully():
    run = Run(**COMMAND)
    run.ask(modes.on_start)
    run.ask(modes.on_stop, "is stopped")
    run.tell(modes.on_all_started)
    assert phases(run) == {1: DRAINING}


def test_a_patient_stop_cuts_no_work_short_until_a_plain_one_follows():
    run = ready(**COMMAND)
    run.ask(modes.on_stop, "is being upgraded", patient=True)
    run.tell(modes.on_all_started)
    assert run.app.workers[1].cutoff == math.inf
    run.ask(modes.on_stop, "is stopped")
    assert run.app.workers[1].cutoff == run.now + 30


def test_a_run_outlasts_a_deploy_and_an_upgrade_and_is_not_tried_again():
    run = ready(**JOB)
    reply = run.ask(runs.on_run)
    run.started(1)
    assert run.answers[run.restart(**JOB, nice=1)] == ""
    assert (phases(run), run.app.state) == ({1: SERVING}, State.RUNNING)
    run.ask(modes.on_stop, "is being upgraded", patient=True)
    run.tell(modes.on_all_started)
    assert phases(run) == {1: SERVING}
    run.ask(modes.on_start)
    run.tell(worker_events.on_lost, 1, "crashed")
    run.tell(worker_events.on_gone, 1, "exited with code 3")
    assert (run.answers[reply], phases(run), run.app.state) == ("exited with code 3", {}, State.SCHEDULED)


def test_a_part_waits_for_its_app_and_recovers_where_it_was():
    run = Run(**COMMAND, part_of="shop")
    reply = run.ask(modes.on_start)
    run.tell(following.on_follow, None, "no migrations")
    assert (phases(run), run.answers[reply], run.app.state) == ({}, "no migrations", State.FAILED)
    run.tell(following.on_follow, "first")
    run.settle().tell(following.on_follow, "second")
    run.tell(worker_events.on_lost, 1, "crashed")
    run.settle().restart()
    assert [launch.release.location for launch in run.settle().did(actions.Launch)] == [
        "first",
        "first",
        "second",
    ]


def test_the_old_release_serves_and_recovers_during_before_deploy_and_after_it_fails():
    run = ready(exclusive=True)
    before, reply = run.app.release, run.restart(exclusive=True, **MIGRATING)
    assert phases(run) == {1: SERVING}
    run.tell(worker_events.on_lost, 1, "crashed")
    run.tell(worker_events.on_gone, 1)
    run.started(2)
    run.prepared("no")
    assert (run.answers[reply], phases(run.settle()), run.app.release) == ("no", {2: SERVING}, before)
    assert len(run.did(actions.Prepare)) == 1


def test_a_first_start_repeats_only_the_step_that_failed():
    run = Run(**MIGRATING)
    run.ask(modes.on_start)
    run.prepared("no database")
    run.now += 1
    run.tell(on_timer)
    run.prepared()
    run.failed(1)
    assert run.settle().app.state is State.READY
    assert [action.release.prepared for action in run.did(actions.Prepare)] == [0, 1]


def test_a_canary_has_its_share_of_workers_and_a_lost_one_is_replaced():
    run = ready(workers=4)
    reply = run.restart(canary=Canary(50, 120))
    run.started(5)
    run.started(6)
    run.tell(worker_events.on_lost, 5, "crashed")
    run.started(7)
    assert (run.numbers(SERVING), run.numbers(CANARY)) == ([1, 2, 3, 4], [6, 7])
    assert "canary is under way" in run.answers[run.restart()]
    run.tell(deploys.on_canary_ended)
    assert {worker.code for worker in run.settle().app.workers.values()} == {"code of 5"}
    assert (run.numbers(SERVING)[:2], run.answers[reply]) == ([6, 7], "")


def test_only_a_workers_first_fault_during_a_canary_counts_against_its_release():
    run = ready(workers=2)
    run.tell(worker_events.on_lost, 1, "crashed")
    run.settle().restart(canary=TENTH)
    run.started(4)
    run.tell(worker_events.on_unfit, 2, "recycled")
    run.tell(worker_events.on_unfit, 3, "stalled")
    run.tell(worker_events.on_lost, 3, "crashed")
    run.tell(worker_events.on_lost, 4, "memory")
    run.tell(worker_events.on_lost, 4, "crashed")
    assert run.did(actions.CountLoss) == [
        actions.CountLoss(False, "stalled"),
        actions.CountLoss(True, "memory"),
    ]


def test_a_canary_that_is_turned_down_or_called_off_changes_nothing():
    run = ready()
    before = run.app.release
    for end in (
        lambda: run.tell(deploys.on_canary_ended, "it fails"),
        lambda: run.ask(deploy_requests.on_call_off_canary),
    ):
        reply = run.restart(canary=TENTH, threads=2)
        run.started(run.app.launched)
        end()
        assert run.answers[reply]
        assert (phases(run.settle()), run.app.release, run.app.past.previous) == ({1: SERVING}, before, None)


def test_a_rollback_skips_restarts_that_changed_nothing_and_runs_no_before_deploy():
    run = ready(**MIGRATING)
    assert "no earlier release" in run.answers[run.ask(deploy_requests.on_roll_back)]
    run.restart(threads=2)
    run.settle().restart()
    run.tell(worker_events.on_same_code, 3)
    reply = run.settle().ask(deploy_requests.on_roll_back)
    app = run.settle().app
    assert (run.answers[reply], app.release.code, app.release.settings.threads) == ("", "code of 1", 8)
    assert (app.past.undone.threads, len(run.did(actions.Prepare))) == (2, 1)
    assert "rolled back already" in run.answers[run.ask(deploy_requests.on_roll_back)]
    run.restart()
    assert (run.settle().app.past.undone, run.app.past.previous.code) == (None, "code of 1")
