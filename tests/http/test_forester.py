"""Forester's /bb routes."""

import pytest

from blackboard import Host, InMemoryStore, Keys, Rules
from tests.http.by_hand import client_of, failure

REFUSED = "refused"
WAY_TO = {"unlocked": ["put"], "locked": ["put", "lock"], "taken": ["put", "take"], "absent": []}
# The answer, then the key's value and whether it is locked.
TABLE = {
    "get": [("old", "old", False), ("old", "old", True), (None, None, False), (None, None, False)],
    "put": [(None, "new", False), (REFUSED, "old", True), *[(None, "new", False)] * 2],
    "take": [("old", None, False), (REFUSED, "old", True), *[(REFUSED, None, False)] * 2],
    "lock": [(None, "old", True), (None, "old", True), *[(REFUSED, None, False)] * 2],
    "unlock": [(None, "old", False), (None, "old", False), *[(None, None, False)] * 2],
    "contains": [
        (True, "old", False),
        (True, "old", True),
        (True, None, False),
        (False, None, False),
    ],
}


@pytest.fixture
async def host():
    async with Host(InMemoryStore(), rules=Rules([Keys("memory")])) as host:
        await host.create("robot")
        yield host


@pytest.fixture
async def http(host):
    async with client_of(host, forester=("robot", "memory")) as client:
        yield client


async def do(http, operation, key, value=None):
    if operation == "put":
        response = await http.post(f"/bb/{key}", json=value)
    else:
        response = await http.get(f"/bb/{key}" if operation == "get" else f"/bb/{key}/{operation}")
    assert response.status_code in (200, 422)
    return response.json() if response.is_success else REFUSED


@pytest.mark.parametrize("operation", TABLE)
async def test_each_operation_does_as_forester_does_in_each_state(http, operation):
    found = []
    for key, steps in WAY_TO.items():
        for step in steps:
            await do(http, step, key, "old")
        found.append(
            tuple([await do(http, each, key, "new") for each in (operation, "get", "locked")])
        )
    assert found == TABLE[operation]


async def test_the_keys_are_the_boards_own(http, host):
    await http.post("/bb/arm%2Fangle", json={"degrees": 1.5})
    model = await host.get("robot")
    assert model.reader.keys("memory").get("arm/angle") == {"degrees": 1.5}
    assert model.reader.read_board()[-1].writer == "forester"
    assert (await http.get("/")).text == "OK"


async def test_the_routes_are_off_unless_asked_for(host):
    async with client_of(host) as http:
        for path in "/", "/bb/k", "/bb/k/take":
            assert failure(await http.get(path)) == (404, "no_such_route")
