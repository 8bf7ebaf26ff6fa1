"""Writes to a board until it is killed, printing each write that was answered."""

import asyncio
import sys
from itertools import count

from blackboard import Agent, Level, SqliteStore, Write, create_model

WRITERS = 8


async def copy(board, note):
    changes = await board.changes(note)
    await board.write("attempts", note.to_sequence)
    return [Write("copies", change.sequence) for change in changes]


def copier(run=copy):
    return Agent("copier", run=run, subscribes_to=["signals"], lease=0.25)


async def copy_and_say_so(board, note):
    print("turn", flush=True)
    return await copy(board, note)


async def keep_writing(control, writer):
    for number in count():
        content = f"{writer}-{number}"
        written = await control.write("signals", content, writer=writer)
        print(written.sequence, content, flush=True)


async def main(path, life):
    async with create_model(
        board_id="b",
        store=SqliteStore(path),
        regions=[Level("signals"), Level("attempts"), Level("copies")],
        agents=[copier(copy_and_say_so)],
        exist_ok=True,
    ) as model:
        await asyncio.gather(*(keep_writing(model.control, f"{life}.{n}") for n in range(WRITERS)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
