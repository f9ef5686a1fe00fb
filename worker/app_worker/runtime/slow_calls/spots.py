"""Put a sample of a call's stacks into words, and tell a long poll from a slow call."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

from app_protos.blame import is_suspect
from app_worker.runtime.diagnostics import waits
from app_worker.runtime.diagnostics.own_code import OwnCode
from app_worker.runtime.diagnostics.positions import Part, Position, by_call, explain

# How apps wait for news from Redis or PostgreSQL.
_SUBSCRIBES = frozenset(
    {"blpop", "brpop", "blmove", "bzpopmin", "xread", "xreadgroup", "get_message", "listen", "notifies"}
)
_ENDS_FLOW = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Spot(NamedTuple):
    """Where a call's time went."""

    where: str
    cause: str = ""
    is_poll: bool = False


def spots_of_calls(parts: list[Part], own_code: OwnCode) -> dict[int, Spot]:
    """Say where each call that has one of these parts waits, by its number."""
    calls = by_call(parts)
    spots = {positions: _spot(positions, parts, own_code) for positions in set(calls.values())}
    return {number: spots[positions] for number, positions in calls.items()}


def _spot(positions: tuple[Position, ...], parts: list[Part], own: OwnCode) -> Spot:
    reading = explain(positions, parts, own.directory)
    if reading.queue:
        return Spot(f"queued for the pool {reading.queue}, whose threads were in {reading}", waits.POOL)
    position = reading.position
    if position.backtrace and position.backtrace[-1][0].co_name == "__sleep0":  # it only yields the loop
        return Spot(f"in {reading.place}")
    return Spot(f"in {reading}", reading.cause, _is_poll(reading.cause, position, positions, own))


def _is_poll(cause: str, position: Position, positions: tuple[Position, ...], own: OwnCode) -> bool:
    if cause in (waits.CLIENT, waits.EVENT, waits.QUEUE):
        return True
    if not (lines := own.lines_in(position.backtrace)):
        return False
    code, line = lines[-1]
    if cause == waits.SLEEP:
        return _is_in_while_loop(code, line)
    if cause in waits.OUTSIDE:
        return not _SUBSCRIBES.isdisjoint(_names_on(code, line))
    # The app awaits a bare future of its own. A library's stands for work that is being done.
    files = [code.co_filename for code, _ in position.backtrace if is_suspect(code.co_filename)]
    does_nothing_else = all(one.kind == "task" and one.depth <= position.depth for one in positions)
    return not cause and does_nothing_else and own.has_file(files[-1])


def _steps_on(steps: list[dis.Instruction], line: int) -> list[dis.Instruction]:
    return [step for step in steps if step.positions and step.positions.lineno == line]


@functools.lru_cache(256)
def _names_on(code: CodeType, line: int) -> frozenset[str]:
    steps = _steps_on(list(dis.get_instructions(code)), line)
    return frozenset(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))


@functools.lru_cache(256)
def _is_in_while_loop(code: CodeType, line: int) -> bool:
    """Whether control can come back to a call on this line without taking a `for` loop's next item."""
    steps = list(dis.get_instructions(code))
    indexes = {step.offset: at for at, step in enumerate(steps)}
    calls = [indexes[step.offset] for step in _steps_on(steps, line) if step.opname.startswith("CALL")]
    todo, reached = [at + 1 for at in calls[:1]], set[int]()
    while todo:
        if (at := todo.pop()) in reached or at == len(steps) or steps[at].opname in ("FOR_ITER", "GET_ANEXT"):
            continue
        reached.add(at)
        if steps[at].opcode in dis.hasjrel:
            todo.append(indexes[steps[at].argval])
        if not steps[at].opname.startswith(_ENDS_FLOW):
            todo.append(at + 1)
    return not reached.isdisjoint(calls[:1])
