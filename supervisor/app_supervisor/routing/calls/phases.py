"""Where a call is in its life, and where it may go from there.

A call is answered exactly once, and its work may outlast the answer. Whether its client is still there, and
whether it has a place in max_calls, are separate facts: either can change in any phase.
"""

from enum import IntEnum, auto


class CallPhase(IntEnum):
    # Not yet answered.
    NEW = auto()
    AWAITING_KEY = auto()
    AWAITING_WORKER = auto()
    SENT = auto()  # a worker has it
    INTERRUPTED = auto()  # its worker is stopping and has cancelled it, but a thread still runs it
    # Answered.
    ANSWERED = auto()  # its worker, if it has one, has yet to say what still runs
    BACKGROUND = auto()  # wanted work goes on, such as an ASGI background task
    STRANDED = auto()  # nobody waits for it, and something of it may still run
    OVER = auto()  # nothing of it runs anywhere


NEXT_PHASES: dict[CallPhase, set[CallPhase]] = {
    CallPhase.NEW: {CallPhase.AWAITING_KEY, CallPhase.AWAITING_WORKER, CallPhase.SENT, CallPhase.ANSWERED},
    CallPhase.AWAITING_KEY: {CallPhase.AWAITING_WORKER, CallPhase.ANSWERED},
    CallPhase.AWAITING_WORKER: {CallPhase.SENT, CallPhase.ANSWERED},
    CallPhase.SENT: {CallPhase.AWAITING_WORKER, CallPhase.INTERRUPTED, CallPhase.ANSWERED},
    CallPhase.INTERRUPTED: {CallPhase.AWAITING_WORKER, CallPhase.INTERRUPTED, CallPhase.ANSWERED},
    CallPhase.ANSWERED: {CallPhase.BACKGROUND, CallPhase.STRANDED, CallPhase.OVER},
    CallPhase.BACKGROUND: {CallPhase.STRANDED, CallPhase.OVER},
    CallPhase.STRANDED: {CallPhase.STRANDED, CallPhase.OVER},
    CallPhase.OVER: set(),
}

# Python 3.11 takes 50 ns to find a member on its enum, so the path of every call uses these names.
SENT, ANSWERED, OVER = CallPhase.SENT, CallPhase.ANSWERED, CallPhase.OVER
