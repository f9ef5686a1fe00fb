"""The table of the handover's stages. The integration tests kill a real front in each."""

import random

import pytest

from app_supervisor.parent.stages import Action, Event, HandoverStage, decide

ANSWERS = {action for action in Action if action.name.startswith("ANSWER")}


class Model:
    """Which fronts exist, known only from the actions. That decides which events can happen."""

    def __init__(self):
        self.stage, self.starting, self.serving, self.pausing, self.asked = (
            HandoverStage.BOOTING,
            True,
            False,
            False,
            0,
        )

    def possible(self):
        starting = [Event.READY, Event.START_FAILED]
        serving = [Event.SETTLED, Event.UPGRADE_ASKED, Event.ROLLBACK_ASKED, Event.LOST]
        return starting * self.starting + serving * self.serving + [Event.PAUSE_ENDED] * self.pausing

    def handle(self, event):
        self.stage, actions = decide(self.stage, event)
        self.starting &= event is not Event.START_FAILED
        self.serving &= event is not Event.LOST
        self.pausing &= event not in (Event.PAUSE_ENDED, Event.STOP)
        for action in actions:
            if action.name.startswith("START"):
                assert not self.starting, "two fronts start at once"
                self.starting = True
            if action in (Action.START_ROLLBACK, Action.RESTORE_OLD_RECORD):
                assert self.asked
            self.starting &= action not in (Action.HAND_OVER, Action.ABANDON_START)
            self.serving |= action is Action.HAND_OVER
            self.pausing |= action.name.startswith("PAUSE")
            self.asked += (action is Action.START_UPGRADE) - (action in ANSWERS)
            assert self.asked in (0, 1)


def test_every_event_that_can_happen_is_decided_and_every_stage_leads_back_to_serving():
    rng, seen = random.Random(1), set()
    for _ in range(2000):
        model = Model()
        for _ in range(rng.randrange(15)):
            if events := model.possible():
                model.handle(Event.STOP if rng.random() < 0.02 else rng.choice(events))
        seen.add(model.stage)
        for _ in range(3):  # from here on, nothing fails
            if model.stage not in (HandoverStage.SERVING, HandoverStage.STOPPING):
                model.handle(model.possible()[0])
        if model.stage is not HandoverStage.STOPPING:
            assert (model.stage, model.serving, model.starting, model.asked) == (
                HandoverStage.SERVING,
                True,
                False,
                0,
            )
    assert seen == set(HandoverStage)


def test_an_event_that_cannot_happen_is_named():
    with pytest.raises(ValueError, match=r"READY.*SERVING"):
        decide(HandoverStage.SERVING, Event.READY)
