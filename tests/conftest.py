import pytest

from blackboard import InMemoryStore, SqliteStore
from blackboard.testing import ManualClock


@pytest.fixture(params=["memory", "sqlite"])
async def store(request, tmp_path):
    """An open, empty store of each kind that needs no server."""
    made = InMemoryStore() if request.param == "memory" else SqliteStore(tmp_path / "b.sqlite3")
    async with made:
        yield made


@pytest.fixture
def clock():
    return ManualClock()
