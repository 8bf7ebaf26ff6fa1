import pytest

from blackboard import InMemoryStore
from tests.keys.boards import create


@pytest.fixture
def memory():
    return InMemoryStore()


@pytest.fixture
async def model(memory, clock):
    async with create(memory, clock) as opened:
        yield opened


@pytest.fixture
def board(model):
    return model.control.as_agent("one")


@pytest.fixture
def keys(board):
    return board.keys("memory")
