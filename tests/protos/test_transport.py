"""What a front and its worker share: the link and the slate."""

import asyncio
import random
import tempfile

import pytest

from app_protos.link_pb2 import DATA
from app_protos.transport.link import Link
from app_protos.transport.slate import Slate


@pytest.mark.parametrize("seed", range(5))
def test_each_calls_frames_cross_the_link_whole_and_in_order(seed):
    dice = random.Random(seed)
    sizes = [0, 1, 1000, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 3 << 20]
    sent = [(dice.randrange(1, 4), number, dice.randbytes(dice.choice(sizes))) for number in range(25)]

    async def main():
        received, wire, batches = asyncio.Queue(), asyncio.Queue(), []

        async def write(batch):
            batches.append(len(batch))
            wire.put_nowait(batch)

        sender, receiver = (
            Link(None),
            Link(lambda frame, payload: received.put_nowait((frame.call, frame.size, payload))),
        )
        tasks = [
            asyncio.create_task(sender.run(asyncio.Event().wait, write)),
            asyncio.create_task(receiver.run(wire.get, None)),
        ]
        for call, number, payload in sent:
            sender.send(call, DATA, payload, size=number)
            if dice.random() < 0.3:
                await asyncio.sleep(0)
        frames = [await received.get() for _ in sent]
        for task in tasks:
            task.cancel()
        assert max(batches) < 3.1 * (1 << 18)
        return frames

    assert sorted(asyncio.run(main()), key=lambda frame: frame[0]) == sorted(sent)


def test_the_slate_knows_what_started():
    with tempfile.TemporaryFile() as file:
        front, worker = Slate.create(file.fileno(), 2), Slate(file.fileno())
    assert worker.mark_started(1, 7)
    assert (front.answer(1, 7), front.answer(1, 8), front.answer(0, 7)) == (b"", None, None)
    worker.keep_answer(1, 7, b"answer")
    assert front.answer(1, 7) == b"answer"
    front.stop_new_calls()
    assert (worker.mark_started(0, 9), front.answer(0, 9)) == (False, None)
