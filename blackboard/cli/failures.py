"""How a command ends when it cannot finish."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from blackboard.cli.terminal import complain
from blackboard.core.errors import BlackboardError

FAILED = 1
INTERRUPTED = 130


@contextmanager
def reported_plainly() -> Iterator[None]:
    """Turn a user's mistake into one line on stderr and an exit code. A bug keeps its traceback."""
    try:
        yield
    except BaseException as error:
        cause = _only_cause(error)
        if isinstance(cause, KeyboardInterrupt):
            raise SystemExit(INTERRUPTED) from None
        if not isinstance(cause, BlackboardError | OSError):
            raise
        if not isinstance(cause, BrokenPipeError):
            complain(_explain(cause))
        _abandon_unwritable_output()
        raise SystemExit(FAILED) from None


def _only_cause(error: BaseException) -> BaseException:
    # A task group wraps even a single exception.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def _abandon_unwritable_output() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        # Or Python would flush again as it exits, and report that failure too.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
