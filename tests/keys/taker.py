"""`python -m tests.keys.taker URL`: waits on every key, then prints the values it got."""

import asyncio
import json
import sys

from blackboard import attach_model, open_store

VALUES = 20
TAKERS_PER_KEY = 3


async def main(url):
    async with attach_model(board_id="b", store=open_store(url)) as model:
        keys = model.control.as_agent("taker").keys("memory")

        async def take(number):
            if taken := await keys.take(f"k{number}", wait=60):
                await keys.put(f"receipt{number}", True)
            return taken

        takers = asyncio.gather(*map(take, [*range(VALUES)] * TAKERS_PER_KEY))
        await model.control.catch_up()
        print("ready", flush=True)
        print(json.dumps([taken.value for taken in await takers if taken]))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
