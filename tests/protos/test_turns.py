"""The order in which the front's loop is shared. Each step here is slow enough to end its turn."""

import asyncio
import time

from app_protos.transport import turns


def test_a_group_with_many_connections_gets_no_more_turns_than_one_with_a_single_connection():
    order = []

    def connection(name, steps):
        left = iter(range(steps - 1))

        def step():
            order.append(name)
            time.sleep(0.002)
            return next(left, None) is not None

        return step

    async def main():
        for _ in range(20):
            turns.take(connection("crowd", 2), "crowd")
        turns.take(connection("quiet", 3), "quiet")
        await turns.wait("crowd")
        order.append("the crowd's task")
        while order.count("crowd") < 40:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)

    asyncio.run(main())
    assert order[:7] == ["crowd", "quiet"] * 3 + ["crowd"]
    assert order.index("the crowd's task") > 20
