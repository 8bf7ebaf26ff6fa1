"""Throwaway database servers on loopback, started as the tests start theirs."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def throwaway_servers(*names: str) -> Iterator[dict[str, str]]:
    """The URL of each named server that is installed."""
    urls = {}
    with ExitStack() as stack:
        for name in names:
            try:
                urls[name] = _start(name, stack)
            except _absent() as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
        yield urls


def _start(name: str, stack: ExitStack) -> str:
    from tests.servers import mongodb, postgres

    if name == "PostgreSQL":
        return str(stack.enter_context(postgres.running_postgres()).url())
    return f"{stack.enter_context(mongodb.running_mongod()).url}/benchmark"


def _absent() -> tuple[type[BaseException], ...]:
    try:
        import pytest

        from tests.servers.postgres import NotInstalledError
    except ImportError:
        return (ImportError,)
    return NotInstalledError, pytest.skip.Exception
