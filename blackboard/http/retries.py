"""When, and how soon, an HTTP request is worth sending again."""

import random
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 30.0


def is_passing(status: int) -> bool:
    return status >= 500 or status in (408, 425, 429)


def pause_after(failures: int, retry_after: str | None, longest: float) -> float:
    """Jittered, doubling, and no shorter than the other side asked for, within reason."""
    backoff = min(FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), longest)
    asked = min(_seconds_until(retry_after or ""), LONGEST_PAUSE_SECONDS)
    return max(backoff * random.uniform(0.5, 1), asked)


def _seconds_until(retry_after: str) -> float:
    try:
        if retry_after[:1].isdigit():
            return float(retry_after)
        when = parsedate_to_datetime(retry_after)
        return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0
