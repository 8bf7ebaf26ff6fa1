import subprocess
import sys

from blackboard import Settled, SqliteStore, attach_model
from tests import crash_victim
from tests.core.boards import contents, events_of


def answered_before_the_kill(path, life, turns):
    """Run the victim until that many turns have begun, and kill -9 it."""
    command = [sys.executable, crash_victim.__file__, str(path), str(life)]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as victim:
        try:
            while turns and (line := victim.stdout.readline()):
                lines.append(line)
                turns -= line == "turn\n"
        finally:
            victim.kill()
        lines += victim.stdout.readlines()
    assert turns == 0, "the victim died by itself"
    writes = [line.split() for line in lines if line.endswith("\n") and line != "turn\n"]
    return {int(sequence): content for sequence, content in writes}


async def test_after_kill_9_every_answered_write_is_there_and_turns_landed_exactly_once(tmp_path):
    path, answered = tmp_path / "b.sqlite3", {}
    for life, turns in enumerate([3, 10, 5]):
        answered |= answered_before_the_kill(path, life, turns)
    async with (
        SqliteStore(path) as store,
        attach_model(board_id="b", store=store, agents=[crash_victim.copier()]) as model,
    ):
        await model.control.drain(timeout=60)
        assert await model.control.settle() == Settled()
        sequences = [event.sequence for event in await events_of(store)]
    signals = {each.sequence: each.content for each in model.reader.read_level("signals")}
    assert {content[0] for content in answered.values()} == {"0", "1", "2"}
    assert answered.items() <= signals.items()
    assert len(set(signals.values())) == len(signals)
    assert sequences == list(range(1, model.reader.sequence + 1))
    assert contents(model.reader, "copies") == list(signals)
