"""A keeper's decisions, with no process and no clock: examples, then random runs that check every step."""

import random
from collections import Counter

import pytest

from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.checks.scaling import Load, Scaler
from app_supervisor.keeping.plan import events as ev
from app_supervisor.keeping.plan.app_state import AppState, Mode, Release, State, WorkerPhase, backoff
from app_supervisor.keeping.plan.decide import decide, next_timer
from harness import ROOT


def settings(**keys):
    return AppSettings.model_validate({"app": "a:b", **keys}, context=".")


class Run:
    """Plays the keeper's part. Replies are numbers, and each load from disk gives a new piece of code."""

    def __init__(self, **keys):
        self.app = AppState(Release(settings(**keys)))
        self.now = 100.0
        self.asked = 0
        self.answers = {}
        self.restarts = Counter()

    def tell(self, event):
        before = self.app
        snapshot = repr(before)
        self.app, actions = decide(before, event, self.now)
        assert repr(before) == snapshot
        for action in actions:
            if isinstance(action, ev.AnswerCommand):
                assert action.reply not in self.answers
                self.answers[action.reply] = action.error
            elif isinstance(action, ev.CountRestart):
                self.restarts[action.reason] += 1
        return actions

    def ask(self, command, *arguments, **options):
        self.asked += 1
        self.tell(command(self.asked, *arguments, **options))
        return self.asked

    def restart(self, force=False, **keys):
        return self.ask(ev.Restart, "operator", settings(**keys) if keys else self.app.newest_settings, force)

    def numbers(self, *phases):
        return [worker.number for worker in self.app.in_phase(*phases)]

    def started(self, number):
        self.tell(ev.Started(number, self.app.workers[number].release.code or f"code of {number}"))

    def failed(self, number):
        self.tell(ev.StartFailed(number, "broken"))
        self.tell(ev.Gone(number))

    def settle(self):
        """From here on every start succeeds, and every drain ends."""
        for _ in range(200):
            if ending := self.numbers(WorkerPhase.DRAINING, WorkerPhase.ENDING):
                self.tell(ev.Gone(ending[0]))
            elif starting := self.numbers(WorkerPhase.STARTING):
                self.started(starting[0])
            elif (timer := next_timer(self.app, self.now)) < float("inf"):
                self.now = timer
                self.tell(ev.Timer())
            else:
                return self
        raise AssertionError(f"it never settles: {self.app}")


def ready(**keys):
    run = Run(**keys)
    run.ask(ev.Start)
    return run.settle()


def test_a_recovery_runs_the_code_that_was_serving_even_while_a_deploy_fails():
    run = ready()
    reply = run.restart(threads=3)
    run.tell(ev.Lost(1, "crashed"))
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
    reply = run.ask(ev.Stop, "is stopped")
    run.ask(ev.Wake)
    assert (run.settle().app.state, run.answers[reply]) == (State.STOPPED, "")


def test_a_trial_becomes_the_replacement():
    run = ready()
    run.tell(ev.SetWorkerCount(1, trial=True))
    run.started(2)
    run.tell(ev.Unfit(1, "stalled"))
    assert (run.numbers(WorkerPhase.SERVING), run.numbers(WorkerPhase.DRAINING), run.app.launched) == (
        [2],
        [1],
        2,
    )
    assert run.restarts == {"stalled": 1}


def test_recoveries_wait_for_room_rather_than_end_a_drain():
    run = ready()
    for number in range(1, 5):
        run.tell(ev.Unfit(number, "stranded"))
        run.started(number + 1)
    run.tell(ev.Unfit(5, "stranded"))
    assert (run.numbers(WorkerPhase.DRAINING), run.numbers(WorkerPhase.STARTING, WorkerPhase.ENDING)) == (
        [1, 2, 3, 4],
        [],
    )
    run.tell(ev.Lost(5, "crashed"))
    assert run.numbers(WorkerPhase.STARTING) == [6]


VERSIONS = [{}, {"threads": 2}, {"workers": 3}, {"workers": "1-4"}, {"exclusive": True}]


def random_step(run, dice):
    """Returns whether it was an order to kill."""
    starting, serving = run.numbers(WorkerPhase.STARTING), run.numbers(WorkerPhase.SERVING)
    living, ending = (
        run.numbers(WorkerPhase.SERVING, WorkerPhase.TRIAL, WorkerPhase.DRAINING),
        run.numbers(WorkerPhase.DRAINING, WorkerPhase.ENDING),
    )
    force, pick = dice.random() < 0.2, dice.choice
    steps = [
        (2, True, lambda: run.ask(ev.Start, lazily=force)),
        (1, True, lambda: run.ask(ev.Wake)),
        (2, True, lambda: run.ask(ev.Restart, "operator", settings(**pick(VERSIONS)), force)),
        (1, True, lambda: run.ask(ev.Restart, "config", settings(**pick(VERSIONS)), only_if_started=True)),
        (0.7, True, lambda: run.ask(ev.Stop, "is stopped", force, bounded=pick([True, False]))),
        (1, True, lambda: run.tell(pick([ev.IdleTimeout(), ev.AllStarted(), ev.Timer()]))),
        (2, True, lambda: run.tell(ev.SetWorkerCount(dice.randint(1, 4), trial=pick([True, False])))),
        (8, starting, lambda: run.started(pick(starting))),
        (3, starting, lambda: run.failed(pick(starting))),
        (2, living, lambda: run.tell(ev.Lost(pick(living), "crashed"))),
        (2, serving, lambda: run.tell(ev.Unfit(pick(serving), "stalled", urgent=force))),
        (1, serving, lambda: run.tell(ev.Unfit(pick(serving), "recycled", sick=False))),
        (4, ending, lambda: run.tell(ev.Gone(pick(ending)))),
    ]
    weights = [weight * bool(possible) for weight, possible, _ in steps]
    (index,) = dice.choices(range(len(steps)), weights)
    steps[index][2]()
    return index == 9 or (force and index in (2, 4))


@pytest.mark.parametrize("seed", range(40))
def test_the_rules_hold_through_any_commands_exits_and_failed_starts(seed):
    dice = random.Random(seed)
    run = Run(**dice.choice(VERSIONS))
    for _ in range(250):
        before = run.app
        run.now += dice.choice([0, 0, 0.05, 2, 40])
        may_kill = random_step(run, dice)
        app, workers = run.app, run.app.workers.values()
        exclusive = any(worker.release.settings.exclusive for worker in workers)
        assert not exclusive or len(workers) == 1
        assert sum(not worker.release.code for worker in app.in_phase(WorkerPhase.STARTING)) <= 1
        assert len(app.in_phase(WorkerPhase.SERVING)) <= app.count
        assert sum(worker.for_trial for worker in app.in_phase(WorkerPhase.STARTING, WorkerPhase.TRIAL)) <= 1
        deploys = [app.next_deploy, before.next_deploy, before.deploying and before.deploying.deploy]
        for worker in workers:
            old = before.workers.get(worker.number)
            if old is None:  # only a deploy, or an app with no code yet, reads the disk
                assert worker.deploy or worker.release is app.release
            elif worker.phase is WorkerPhase.ENDING and old.phase in (
                WorkerPhase.SERVING,
                WorkerPhase.DRAINING,
            ):
                assert may_kill or worker.forced or any(deploy and deploy.force for deploy in deploys)
        is_exclusive = exclusive or app.newest_settings.exclusive or app.release.settings.exclusive
        if (
            app.mode is Mode.RUNNING
            and before.in_phase(WorkerPhase.SERVING)
            and not may_kill
            and not is_exclusive
        ):
            assert app.in_phase(WorkerPhase.SERVING)
        if app.mode is Mode.RUNNING and not workers:  # it never gives up
            assert next_timer(app, run.now) < float("inf")

    run.tell(ev.SetWorkerCount(run.app.count, trial=False))
    app = run.settle().app
    assert len(run.answers) == run.asked
    assert app.state in (State.READY, State.IDLE, State.STOPPED)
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
