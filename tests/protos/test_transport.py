"""What a front and its worker share: the link, its rings and the slate."""

import asyncio
import os
import random

import pytest

from app_protos.link_pb2 import DATA, PART, Batch, Frame
from app_protos.transport.link import BATCH_BYTES, Link
from app_protos.transport.link_ring import RING_BYTES
from app_protos.transport.slate import Slate, slate_file

SIZES = [0, 1, 1000, (1 << 15) - 1, 1 << 15, 100_000, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 3 << 20]


@pytest.fixture
def file():
    with open(slate_file(2), "rb") as file:
        yield file.fileno()


class End:
    """One end of a link, whose batches the test carries by hand."""

    def __init__(self):
        self.received = []
        self.link = Link(lambda frame, payload: self.received.append((frame.call, frame.size, payload)))

    def carry_to(self, other):
        """Returns the size of each batch."""
        sizes = []
        while batch := self.link.take(lambda: None):
            other.link.deliver(batch)
            sizes.append(len(batch))
        return sizes


def linked(file):
    front, worker, ours, theirs = End(), End(), Slate(file), Slate(file)
    front.link.use_rings(ours.to_worker, ours.to_front)
    worker.link.use_rings(theirs.to_front, theirs.to_worker)
    return front, worker


def settle(front, worker):
    """Returns the size of each batch."""
    sizes = []
    while more := worker.carry_to(front) + front.carry_to(worker):
        sizes += more
    return sizes


def on_a_loop(step):
    async def main():
        step()

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(5))
def test_each_calls_frames_cross_the_link_whole_and_in_order(file, seed):
    dice = random.Random(seed)
    sent = [(dice.randrange(1, 4), number, dice.randbytes(dice.choice(SIZES))) for number in range(40)]

    def check():
        ends, batches = linked(file), []
        for call, number, payload in sent:
            for end, other in (ends, ends[::-1]):
                end.link.send(call, DATA, dice.choice([bytes, memoryview])(payload), size=number)
                if dice.random() < 0.3:
                    batches += end.carry_to(other)
        batches += settle(*ends)
        assert max(batches) < 3.1 * BATCH_BYTES
        for end in ends:
            assert sorted(end.received, key=lambda frame: frame[0]) == sorted(sent)

    on_a_loop(check)


def test_a_large_frame_of_no_call_needs_no_ring():
    front, worker = End(), End()
    front.link.send(0, DATA, payload := os.urandom(3 * BATCH_BYTES))
    front.carry_to(worker)
    assert worker.received == [(0, 0, payload)]


def test_a_full_ring_holds_back_large_payloads_only_and_they_take_turns(file):
    def check():
        front, worker = linked(file)
        huge, large = os.urandom(8 * RING_BYTES), os.urandom(100_000)
        worker.link.send(1, DATA, huge)
        assert sum(worker.carry_to(front)) < 1000  # the bytes are not in the batches
        worker.link.send(2, DATA, large)
        worker.link.send(3, DATA, b"small")
        worker.carry_to(front)
        assert front.received == [(3, 0, b"small")]
        settle(front, worker)
        assert front.received[1:] == [(2, 0, large), (1, 0, huge)]

    on_a_loop(check)


def test_a_discarded_payload_leaves_the_whole_ring_to_others(file):
    def check():
        front, worker = linked(file)
        for call in range(1, 20):
            worker.link.send(call, DATA, bytes(2 * RING_BYTES))
            worker.carry_to(front)
            worker.link.discard(call)
            front.link.discard(call)
            settle(front, worker)
        worker.link.send(20, DATA, payload := os.urandom(RING_BYTES))
        worker.carry_to(front)
        assert front.received == [(20, 0, payload)]

    on_a_loop(check)


def test_a_worker_can_neither_change_what_was_received_nor_reach_past_its_ring(file):
    front, worker = linked(file)
    worker.link.send(1, DATA, payload := os.urandom(100_000))
    worker.carry_to(front)
    os.pwrite(file, bytes(2 * RING_BYTES), 0)
    assert front.received == [(1, 0, payload)]
    outside = Frame(call=2, kind=PART, slot=RING_BYTES - 1, size=2)
    with pytest.raises(ValueError, match="outside its ring"):
        front.link.deliver(Batch(frames=[outside]).SerializeToString())
    with pytest.raises(PermissionError):
        os.ftruncate(file, 0)


def test_the_slate_knows_what_started(file):
    front, worker = Slate(file), Slate(file)
    assert worker.mark_started(1, 7)
    assert (front.answer(1, 7), front.answer(1, 8), front.answer(0, 7)) == (b"", None, None)
    worker.keep_answer(1, 7, b"answer")
    assert front.answer(1, 7) == b"answer"
    front.stop_new_calls()
    assert (worker.mark_started(0, 9), front.answer(0, 9)) == (False, None)
