"""What a store promises about naming, listing, deleting, watching and reopening."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest

from blackboard.core.errors import BoardDeletedError, UnknownBoardError
from blackboard.stores.base import StoredBoard, opened
from blackboard.testing.conformance_samples import (
    HOSTILE_TEXTS,
    MANY_BYTES,
    MANY_EVENTS,
    SOME_TIME_US,
    MakeStore,
    commit_at,
    hear,
    listed,
    new_board,
    new_log,
    read_all,
)

# Collations disagree with code points on case, accents, spaces and digits; UTF-16 on the last two.
ODD_NAMES = [
    *["a", "A", "B", "a ", " a", "a-b", "ab", "10", "9", "09", "null", "\u00e9", "e\u0301"],
    *["\u00df", "ss", "\U0001f600" * 256, "\uff5e", *HOSTILE_TEXTS],
]


class BoardPromises:
    async def test_a_log_is_no_board_until_published(self, make_store: MakeStore) -> None:
        async with make_store() as one, make_store() as two:
            log = await new_log(one, commit_at(1, due_us=1))
            assert await two.find("board") is None
            assert await listed(two) == await listed(two, due_by_us=1) == []
            assert await one.publish("board", log) is True
            assert await two.find("board") == log
            assert await listed(two) == await listed(two, due_by_us=1) == ["board"]

    async def test_publishing_may_be_repeated(self, make_store: MakeStore) -> None:
        async with make_store() as store:
            log = await new_board(store, "board")
            assert await store.publish("board", log) is True
            await store.begin(log)
            assert await store.find("board") == log

    async def test_one_of_many_racing_logs_gets_the_name(self, make_store: MakeStore) -> None:
        async with make_store() as one, make_store() as two:
            logs = [await new_log(one, commit_at(1)) for _ in range(6)]
            answers = await asyncio.gather(
                *((one, two)[n % 2].publish("board", log) for n, log in enumerate(logs))
            )
            assert answers.count(True) == 1
            winner = logs.pop(answers.index(True))
            assert await one.publish("another", logs.pop()) is True
            for loser in logs:
                await two.delete(loser)
            assert await one.find("board") == winner

    async def test_names_are_exact_and_in_code_point_order(self, make_store: MakeStore) -> None:
        async with make_store() as store:
            logs = {name: await new_board(store, name) for name in ODD_NAMES}
            assert {name: await store.find(name) for name in logs} == logs
            for absent in ("%", "_", ".*", "AB", "e"):
                assert await store.find(absent) is None
            ordered = sorted(logs)
            assert await listed(store) == ordered
            for index, name in enumerate(ordered, 1):
                page = await store.list_boards(after=name, limit=3)
                assert [board.board_id for board in page] == ordered[index : index + 3]

    async def test_a_listing_tells_of_the_last_commit(self, make_store: MakeStore) -> None:
        async with make_store() as one, make_store() as two:
            log = await new_board(one, "board")
            for last in [
                commit_at(2, 4, due_us=5),
                commit_at(5, due_us=SOME_TIME_US),
                commit_at(6, is_open=False),
                commit_at(7, 8, due_us=0),
                commit_at(9),
            ]:
                assert await one.append(log, last)
                assert not await one.append(log, commit_at(last.first_sequence, 20, due_us=7))
                board = StoredBoard(
                    "board", log, last.last_sequence, last.at_us, last.is_open, last.due_us
                )
                assert await two.list_boards() == [board]
                due = await two.list_boards(due_by_us=SOME_TIME_US)
                assert due == ([] if last.due_us is None else [board])

    async def test_only_open_boards_that_are_due_are_listed_as_due(
        self, make_store: MakeStore
    ) -> None:
        async with make_store() as store:
            await new_board(store, "a closed", commit_at(1, is_open=False, due_us=1))
            await new_board(store, "b never", commit_at(1))
            for name, due_us in {"c": 30, "d": 20, "e": 31, "f": 10}.items():
                await new_board(store, name, commit_at(1, due_us=due_us))
            assert await listed(store, due_by_us=0) == []
            assert await listed(store, due_by_us=10) == ["f"]
            assert await listed(store, due_by_us=30) == ["c", "d", "f"]
            for after, names in {"": ["c", "d"], "c": ["d", "f"], "d": ["f"], "f": []}.items():
                page = await store.list_boards(after=after, limit=2, due_by_us=30)
                assert [board.board_id for board in page] == names

    async def test_deleting_removes_one_board_and_all_of_it(self, make_store: MakeStore) -> None:
        async with make_store() as one, make_store() as two:
            commit = commit_at(1, due_us=1)
            kept = await new_board(one, "kept", commit)
            log = await new_board(one, "board", commit_at(1, due_us=1))
            await two.delete(log)
            await two.delete(log)
            for first in (1, 2):
                assert await one.append(log, commit_at(first)) is False
                with pytest.raises(BoardDeletedError):
                    await one.read(log, first, MANY_EVENTS, MANY_BYTES)
            assert await one.publish("board", log) is False
            assert await one.find("board") is None
            assert await one.heads([log, kept]) == {kept: 1}
            assert await listed(one) == await listed(one, due_by_us=1) == ["kept"]
            assert await read_all(one, kept) == [commit]

    async def test_a_name_used_again_is_another_board(self, make_store: MakeStore) -> None:
        async with make_store() as one, make_store() as two:
            old = await new_board(one, "board", commit_at(1), commit_at(2))
            await two.delete(old)
            commit = commit_at(1, 2)
            new = await new_board(two, "board", commit)
            assert await one.append(old, commit_at(3)) is False
            await one.delete(old)
            assert await one.find("board") == new
            assert await read_all(one, new) == [commit]

    async def test_an_append_racing_a_deletion_revives_nothing(self, make_store: MakeStore) -> None:
        async with make_store() as one, make_store() as two:
            for _ in range(8):
                log = await new_board(one, "board", commit_at(1), commit_at(2))
                _, _, stale = await asyncio.gather(
                    one.append(log, commit_at(3, due_us=1)),
                    two.delete(log),
                    one.append(log, commit_at(2)),
                )
                assert stale is False
                assert await one.heads([log]) == {}
                assert await listed(one) == await listed(one, due_by_us=1) == []

    async def test_a_read_racing_a_deletion_finds_no_gap(self, make_store: MakeStore) -> None:
        commits = [commit_at(first) for first in range(1, 6)]
        async with make_store() as one, make_store() as two:
            for _ in range(4):
                log = await new_board(one, "board", *commits)
                found, _ = await asyncio.gather(
                    read_all(one, log), two.delete(log), return_exceptions=True
                )
                assert found == commits or isinstance(found, BoardDeletedError)

    async def test_watchers_hear_of_appends_and_deletion_elsewhere(
        self, make_store: MakeStore
    ) -> None:
        heads: asyncio.Queue[int | None] = asyncio.Queue()
        unwatched: list[int | None] = []
        async with make_store() as one, make_store() as two:
            log = await new_board(one, "board")
            other = await new_board(one, "other")
            two.watch(log, heads.put_nowait)
            two.watch(log, unwatched.append)()
            assert await one.append(other, commit_at(2, 9))
            assert await one.append(log, commit_at(2, 3))
            assert set(await hear(heads, 3)) <= {1, 3}
            await one.delete(log)
            assert set(await hear(heads, None)) <= {1, 3, None}
            assert unwatched == []

    async def test_boards_outlast_the_store_being_closed(self, make_store: MakeStore) -> None:
        store = make_store()
        commits = [commit_at(1, 2), commit_at(3)]
        async with store:
            log = await new_board(store, "board", commits[0])
            await store.delete(await new_board(store, "deleted"))
        async with store:
            assert await store.append(log, commits[1])
        later = make_store()
        async with opened(later, create=False):
            assert await later.find("board") == log
            assert await listed(later) == ["board"]
            assert await read_all(later, log) == commits

    async def test_an_empty_database_may_be_opened_by_many_at_once(
        self, make_store: MakeStore
    ) -> None:
        stores = [make_store() for _ in range(4)]
        async with AsyncExitStack() as stack:
            entered = await asyncio.gather(
                *map(stack.enter_async_context, stores), return_exceptions=True
            )
            assert entered == stores
            log = await new_board(stores[0], "board")
            assert [await store.find("board") for store in stores] == [log] * 4

    async def test_looking_into_an_empty_database_finds_no_boards(
        self, make_store: MakeStore
    ) -> None:
        store = make_store()
        # A store with nothing to set up has nothing to refuse.
        with suppress(UnknownBoardError):
            async with opened(store, create=False):
                assert await listed(store) == []
        async with store:
            log = await new_board(store, "board")
            assert await store.find("board") == log
