"""The board that the tests of keys play on."""

from blackboard import Keys, Level, create_model


def create(store, clock=None, *agents, schema=None, **options):
    regions = [Keys("memory", schema=schema), Level("notes")]
    return create_model(
        board_id="b", store=store, clock=clock, regions=regions, agents=agents, **options
    )


def keys_of(model, agent="one"):
    return model.control.as_agent(agent).keys("memory")


def held(reader):
    """The state and value of each key."""
    entries = reader.keys("memory").entries()
    return {key: (entry.state, entry.value) for key, entry in entries.items()}
