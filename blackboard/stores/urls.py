"""A store from a path or URL."""

import os
import re
from urllib.parse import unquote

from blackboard.core.errors import ArgumentError, ArgumentTypeError
from blackboard.stores.base import Store
from blackboard.stores.memory import InMemoryStore
from blackboard.stores.sqlite import SqliteStore

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9]+)(\+\w+)?://(?P<rest>.*)", re.IGNORECASE | re.DOTALL)


def open_store(url: str | os.PathLike[str]) -> Store:
    """The store, not yet opened, for `memory:`, a file path or `sqlite:///…`."""
    if isinstance(url, os.PathLike):
        return SqliteStore(url)
    if not isinstance(url, str):
        raise ArgumentTypeError(f"a store's URL must be a string, not {type(url).__name__}")
    if url in ("memory:", "memory://", ":memory:"):
        return InMemoryStore()
    parts = _URL.fullmatch(url.strip())
    if parts is None:
        return SqliteStore(url)
    scheme = parts["scheme"].lower()
    if scheme == "sqlite":
        if not parts["rest"].startswith("/") or "?" in parts["rest"]:
            raise ArgumentError(
                "a SQLite URL is sqlite:///relative/path or sqlite:////absolute/path, "
                "with no options"
            )
        return SqliteStore(unquote(parts["rest"][1:]))
    raise ArgumentError(f"no store speaks {scheme}://; use memory:, a file path or sqlite:///path")
