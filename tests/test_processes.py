"""Real processes sharing one board in a real database."""

import asyncio
import json
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

from blackboard import open_store, replay
from tests.process_worker import CLAIMS, INCREMENTS, ROUNDS, SIGNALS, join
from tests.servers.postgres import LISTENERS, eventually

PATIENCE_SECONDS = 60
FOUR = ["a", "b", "c", "d"]


class Crew:
    def __init__(self):
        self.processes = {}

    async def all_say(self, word):
        for name, process in self.processes.items():
            assert await process.stdout.readline() == f"{word}\n".encode(), name

    async def reports(self):
        for process in self.processes.values():
            process.stdin.close()
        reports = {}
        for name, process in self.processes.items():
            output = await process.stdout.read()
            assert await process.wait() == 0, name
            reports[name] = json.loads(output)
        return reports


@asynccontextmanager
async def working(job, url, names):
    """Processes that all start the job at the same moment."""
    crew = Crew()
    command = [sys.executable, "-m", "tests.process_worker", job, url]
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            for name in names:
                crew.processes[name] = await asyncio.create_subprocess_exec(
                    *command, name, stdin=PIPE, stdout=PIPE, cwd=Path(__file__).parents[1]
                )
            await crew.all_say("ready")
            for process in crew.processes.values():
                process.stdin.write(b"start\n")
            yield crew
    finally:
        for process in crew.processes.values():
            if process.returncode is None:
                process.kill()
            process.stdin.close()
            await process.communicate()


def signals_in(board):
    return [[signal.sequence, signal.content] for signal in board.read_level("signals")]


def assert_each_signal_was_copied_once(board):
    copies = [copy.content for copy in board.read_level("copies")]
    assert copies == [sequence for sequence, _ in signals_in(board)]


async def test_four_processes_keep_rules_exact_and_land_each_result_once(store_url):
    async with working("race", store_url, FOUR) as crew:
        await crew.all_say("done")
        reports = await crew.reports()
    board = await replay(open_store(store_url), "b")

    told = sorted((n, name) for name, report in reports.items() for n in report["claims"])
    assert [n for n, _ in told] == list(range(CLAIMS))
    assert sorted((claim.content, claim.writer) for claim in board.read_level("claims")) == told
    assert board.read_premise("counter").value == 4 * INCREMENTS
    assert signals_in(board) == sorted(s for report in reports.values() for s in report["signals"])
    assert board.count("signals") == 4 * SIGNALS
    assert_each_signal_was_copied_once(board)
    changes = [[c.sequence, c.region, c.content, c.writer] for c in board.read_board()]
    assert [report["seen"] for report in reports.values()] == [changes] * 4


async def test_no_process_starves_even_a_slow_one_while_the_others_write_flat_out(store_url):
    async with working("flood", store_url, ["a", "b", "c", "slow"]) as crew:
        # None of them lets up until all four have had their rounds.
        await crew.all_say("done")
        written = await crew.reports()
    board = await replay(open_store(store_url), "b")
    assert Counter(noise.writer for noise in board.read_level("noise")) == written
    assert min(written.values()) >= ROUNDS


async def test_sixteen_processes_open_one_empty_database_at_once(store_url):
    async with working("arrive", store_url, map(str, range(16))) as crew:
        reports = await crew.reports()
    async with open_store(store_url) as store:
        board = await replay(store, "b")
        assert [stored.board_id for stored in await store.list_boards()] == ["b"]
    assert signals_in(board) == sorted(signal for [signal] in reports.values())
    assert board.count("signals") == 16


async def test_postgresql_restarted_in_mid_run_loses_and_doubles_nothing(
    postgres_server, postgres_url
):
    # A crash would now lose the last answered writes of a store that went by this default.
    database = postgres_url.rpartition("/")[2]
    postgres_server.sql(f"ALTER DATABASE {database} SET synchronous_commit = off")
    async with (
        working("persevere", postgres_url, FOUR) as crew,
        join(open_store(postgres_url), hosts_agent=False) as model,
    ):

        def everyone_wrote_from(sequence):
            writers = Counter(s.writer for s in model.reader.read_level("signals", sequence))
            return all(writers[name] >= 5 for name in FOUR)

        await eventually(lambda: everyone_wrote_from(0))
        await asyncio.to_thread(postgres_server.restart, crash=True)
        await model.control.catch_up()
        restarted_at = model.reader.sequence
        await eventually(lambda: everyone_wrote_from(restarted_at))
        reports = await crew.reports()
    board = await replay(open_store(postgres_url), "b")
    assert signals_in(board) == sorted(s for answered in reports.values() for s in answered)
    assert_each_signal_was_copied_once(board)


async def test_a_write_wakes_an_agent_whose_listener_was_killed(postgres_server, postgres_url):
    def listeners():
        return postgres_server.sql(f"SELECT pid {LISTENERS}", postgres_url)

    async with working("listen", postgres_url, ["host"]) as crew:
        killed = await eventually(listeners)
        assert postgres_server.sql(f"SELECT pg_terminate_backend({killed})") == "t"
        await eventually(lambda: listeners() not in ("", killed))
        async with join(open_store(postgres_url), hosts_agent=False) as model:
            written = await model.control.write("signals", "later", writer="test")
            [copy] = await eventually(lambda: model.reader.read_level("copies"))
        assert copy.content == written.sequence
        assert await crew.reports() == {"host": 1}
