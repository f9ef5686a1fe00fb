"""Which front serves, as one stage, and what each event does in it. There is no I/O here.

At most one front serves, and at most one is starting. A starting front says READY, takes over, and says
SETTLED once its apps have started. The front before it then retires, which needs no stage of its own.

Two rules keep the operator in control. Every stage leads back to SERVING, or to the parent's exit, with no
command from anyone. And an upgrade counts only once it has settled: until then, any failure brings back
what ran before it.
"""

from enum import Enum, auto


class HandoverStage(Enum):
    BOOTING = auto()  # the first front is starting
    SERVING = auto()
    PROVING = auto()  # the old front serves, and the new one is starting from what is on disk
    SETTLING = auto()  # the new front serves, and starts the apps that could not run twice
    ROLLING_BACK = auto()  # one of those failed, so a third front is starting from what the old one ran
    RESETTLING = auto()  # the third front serves, and starts those apps
    PAUSING = auto()  # the front was lost, and the next is not due yet
    RECOVERING = auto()  # the next is starting
    STOPPING = auto()


class Event(Enum):
    # From the front that is starting.
    READY = auto()
    START_FAILED = auto()
    # From the front that serves.
    SETTLED = auto()
    UPGRADE_ASKED = auto()
    ROLLBACK_ASKED = auto()
    LOST = auto()
    # From elsewhere.
    PAUSE_ENDED = auto()
    STOP = auto()


class Action(Enum):
    START_UPGRADE = auto()
    START_ROLLBACK = auto()
    START_RECOVERY = auto()
    ABANDON_START = auto()
    HAND_OVER = auto()
    TELL_SYSTEMD = auto()
    # Each upgrade that is asked for gets exactly one of these answers.
    REFUSE = auto()
    ANSWER_DONE = auto()
    ANSWER_FAILED = auto()
    ANSWER_ROLLED_BACK = auto()
    ANSWER_NOT_ROLLED_BACK = auto()
    RESTORE_OLD_RECORD = auto()  # so that a recovery runs what the old front ran
    PAUSE_AFTER_LOSS = auto()
    PAUSE_OR_GIVE_UP = auto()  # giving up is a STOP
    KEEP_EXIT_CODE = auto()
    ANNOUNCE_STOP = auto()


_S, _E, _A = HandoverStage, Event, Action

# Any stage that has no row of its own for these events stays as it is, and does this.
_ANYWHERE = {
    _E.SETTLED: [_A.TELL_SYSTEMD],  # a first or recovered front, which had no upgrade to wait for
    _E.UPGRADE_ASKED: [_A.REFUSE],
    _E.ROLLBACK_ASKED: [],
}

TRANSITIONS: dict[HandoverStage, dict[Event, tuple[HandoverStage, list[Action]]]] = {
    _S.BOOTING: {
        _E.READY: (_S.SERVING, [_A.HAND_OVER]),
        _E.START_FAILED: (_S.STOPPING, [_A.KEEP_EXIT_CODE]),
    },
    _S.SERVING: {
        _E.UPGRADE_ASKED: (_S.PROVING, [_A.START_UPGRADE]),
        _E.LOST: (_S.PAUSING, [_A.PAUSE_AFTER_LOSS]),
    },
    _S.PROVING: {
        _E.READY: (_S.SETTLING, [_A.HAND_OVER]),
        _E.START_FAILED: (_S.SERVING, [_A.ANSWER_FAILED]),
        _E.LOST: (_S.PAUSING, [_A.ABANDON_START, _A.ANSWER_FAILED, _A.PAUSE_AFTER_LOSS]),
    },
    _S.SETTLING: {
        _E.SETTLED: (_S.SERVING, [_A.TELL_SYSTEMD, _A.ANSWER_DONE]),
        _E.ROLLBACK_ASKED: (_S.ROLLING_BACK, [_A.START_ROLLBACK]),
        _E.LOST: (_S.PAUSING, [_A.RESTORE_OLD_RECORD, _A.ANSWER_ROLLED_BACK, _A.PAUSE_AFTER_LOSS]),
    },
    _S.ROLLING_BACK: {
        _E.READY: (_S.RESETTLING, [_A.HAND_OVER]),
        _E.START_FAILED: (_S.SERVING, [_A.TELL_SYSTEMD, _A.ANSWER_NOT_ROLLED_BACK]),
        # The third front runs just what a recovery would, so it carries on as one.
        _E.LOST: (_S.RECOVERING, [_A.RESTORE_OLD_RECORD, _A.ANSWER_ROLLED_BACK]),
    },
    _S.RESETTLING: {
        _E.SETTLED: (_S.SERVING, [_A.TELL_SYSTEMD, _A.ANSWER_ROLLED_BACK]),
        _E.LOST: (_S.PAUSING, [_A.ANSWER_ROLLED_BACK, _A.PAUSE_AFTER_LOSS]),
    },
    _S.PAUSING: {
        _E.PAUSE_ENDED: (_S.RECOVERING, [_A.START_RECOVERY]),
    },
    _S.RECOVERING: {
        _E.READY: (_S.SERVING, [_A.HAND_OVER]),
        _E.START_FAILED: (_S.PAUSING, [_A.PAUSE_OR_GIVE_UP]),
    },
    _S.STOPPING: {
        _E.READY: (_S.STOPPING, []),
        _E.START_FAILED: (_S.STOPPING, []),
        _E.SETTLED: (_S.STOPPING, []),
        _E.LOST: (_S.STOPPING, [_A.KEEP_EXIT_CODE]),
        _E.STOP: (_S.STOPPING, []),
    },
}


def decide(stage: HandoverStage, event: Event) -> tuple[HandoverStage, list[Action]]:
    """Return the next stage, and what to do.

    Raises ValueError for an event that can't happen, since the stage has no front or pause to cause it.
    """
    if event in TRANSITIONS[stage]:
        return TRANSITIONS[stage][event]
    if event in _ANYWHERE:
        return stage, _ANYWHERE[event]
    if event is Event.STOP:
        return HandoverStage.STOPPING, [Action.ANNOUNCE_STOP]
    raise ValueError(f"{event.name} can't happen in the stage {stage.name}")
