"""Drive a keeper's plan with no process and no clock."""

import math
from collections import Counter

from app_supervisor.config.settings import AppSettings
from app_supervisor.keeping.plan import (
    actions,
    deploy_requests,
    deploys,
    modes,
    worker_events,
)
from app_supervisor.keeping.plan.app_state import AppState, Deploy, Release, WorkerPhase
from app_supervisor.keeping.plan.decide import decide, next_timer, on_timer

COMMAND = {"command": ["work"]}
JOB = {**COMMAND, "schedule": "* * * * *"}
MIGRATING = {"before_deploy": [["migrate"], ["collect"]]}


def settings(**keys):
    return AppSettings.model_validate(keys if "command" in keys else {"app": "a:b", **keys}, context=".")


class Run:
    """Plays the keeper's part. Replies are numbers, and each load from disk gives a new piece of code."""

    def __init__(self, **keys):
        self.app = AppState(Release(settings(**keys)))
        self.now = 100.0
        self.asked = 0
        self.answers = {}
        self.restarts = Counter()
        self.actions = []

    def tell(self, event, *arguments, **options):
        before = self.app
        snapshot = (dict(vars(before)), dict(before.workers))
        self.app, to_do = decide(before, lambda draft: event(draft, *arguments, **options), self.now)
        assert (vars(before), before.workers) == snapshot
        is_preparing = before.preparing and event is not deploys.on_prepared
        assert bool(is_preparing) + sum(isinstance(one, actions.Prepare) for one in to_do) == bool(
            self.app.preparing
        )
        for action in to_do:
            if isinstance(action, actions.AnswerCommand):
                assert action.reply not in self.answers
                self.answers[action.reply] = action.error
            elif isinstance(action, actions.CountRestart):
                self.restarts[action.reason] += 1
        self.actions += to_do
        return to_do

    def ask(self, command, *arguments, **options):
        self.asked += 1
        self.tell(command, self.asked, *arguments, **options)
        return self.asked

    def restart(self, force=False, canary=None, **keys):
        wanted = settings(**keys) if keys else self.app.newest_settings
        return self.ask(deploy_requests.on_restart, Deploy(Release(wanted), "operator", force, canary))

    def numbers(self, *phases):
        return [worker.number for worker in self.app.in_phase(*phases)]

    def did(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def started(self, number):
        self.tell(
            worker_events.on_started, number, self.app.workers[number].release.code or f"code of {number}"
        )

    def failed(self, number):
        self.tell(worker_events.on_start_failed, number, "broken")
        self.tell(worker_events.on_gone, number)

    def prepared(self, error=""):
        release = self.app.preparing
        succeeded = len(release.settings.before_deploy) - bool(error)
        self.tell(deploys.on_prepared, release.location or "here", succeeded, error)

    def settle(self):
        """From here on every step succeeds, and every drain and run ends."""
        for _ in range(200):
            ending = self.numbers(WorkerPhase.DRAINING, WorkerPhase.ENDING)
            if ending := ending or [number for number, worker in self.app.workers.items() if worker.run]:
                self.tell(worker_events.on_gone, ending[0])
            elif starting := self.numbers(WorkerPhase.STARTING):
                self.started(starting[0])
            elif self.app.preparing:
                self.prepared()
            elif self.app.canary:
                self.tell(deploys.on_canary_ended)
            elif (timer := next_timer(self.app, self.now)) < math.inf:
                self.now = timer
                self.tell(on_timer)
            else:
                return self
        raise AssertionError(f"it never settles: {self.app}")


def ready(**keys):
    run = Run(**keys)
    run.ask(modes.on_start)
    return run.settle()
