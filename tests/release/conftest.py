import pytest

from blackboard import SqliteStore


@pytest.fixture
async def store(tmp_path):
    """A file, so that the release can open it from its own process."""
    async with SqliteStore(tmp_path / "b.sqlite3") as opened:
        yield opened
