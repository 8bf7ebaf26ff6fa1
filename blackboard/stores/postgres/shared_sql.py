"""Statements that serve many logs at once.

None waits for a log's row, so one that is locked holds up no other, and no two can deadlock.
"""

from collections.abc import Iterable
from zlib import crc32

from blackboard.stores.postgres.sql import (
    APPEND_TYPES,
    DURABLY,
    HAS_STANDBY,
    Procedure,
    hexadecimal,
    quote,
)

_NAME_LOCKS = int.from_bytes(b"blck")
# A value of a unique column cannot be skipped while another transaction is writing it.
_BRIEFLY = "SET LOCAL lock_timeout = '100ms'"


class SharedStatements:
    def __init__(self, schema: str) -> None:
        self._logs = logs = f"{quote(schema)}.blackboard_logs"
        commits = f"{quote(schema)}.blackboard_commits"
        given = """unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
    AS given (log, first, last, new_at, new_due, opens, new_id, new_digest, follows, data)"""
        # Nothing is joined, so a plan that was made for a small table suits a large one.
        body = f"""
DECLARE won bigint[];
BEGIN
PERFORM set_config('enable_seqscan', 'off', true),
    set_config('plan_cache_mode', 'force_generic_plan', true), {DURABLY};
won := ARRAY(SELECT log FROM {given}, LATERAL (
    SELECT FROM {logs} WHERE incarnation = log AND head = first - 1 AND (
        follows IS NULL OR follows = coalesce((
            SELECT digest FROM {commits} WHERE incarnation = log AND last_sequence = first - 1
        ), '')
    ) AND (reserved_for IS NULL OR reserved_for = new_id OR reserved_until <= clock_timestamp())
    FOR NO KEY UPDATE SKIP LOCKED
) AS locked);
UPDATE {logs} SET reserved_for = NULL, (head, at_us, due_us, is_open) = (
    SELECT $3[n], $4[n], $5[n], $6[n] FROM array_position($1, incarnation) AS n
) WHERE incarnation = ANY(won);
INSERT INTO {commits}
SELECT log, first, last, new_id, new_digest, new_at, opens, new_due, data
FROM {given} WHERE log = ANY(won);
landed := array_to_string(won, ' ');
COMMIT;
END"""
        arrays = [*(f"{kind}[]" for kind in APPEND_TYPES[:-1]), "text[]"]
        self.append = Procedure(schema, "blackboard_append_many", arrays, "text", body)
        self.find = f"""
SELECT (SELECT incarnation FROM {logs} WHERE board_id = name), {HAS_STANDBY}
FROM unnest($1::text[]) WITH ORDINALITY AS given (name, n) ORDER BY n
"""

    def begin(self, incarnations: Iterable[int]) -> str:
        rows = ", ".join(f"({log:d})" for log in sorted(incarnations))
        return f"""{_BRIEFLY}; SELECT {DURABLY};
INSERT INTO {self._logs} (incarnation) VALUES {rows} ON CONFLICT DO NOTHING
"""

    def publish(self, names: Iterable[tuple[str, int]]) -> str:
        """A name that another such statement is giving is left out, as a locked row is."""
        rows = ", ".join(
            f"({log:d}, {crc32(name.encode()) >> 1}, {hexadecimal(name.encode())})"
            for name, log in names
        )
        return f"""{_BRIEFLY}; SELECT {DURABLY};
WITH given (log, hash, name) AS (VALUES {rows})
UPDATE {self._logs}
SET board_id = (SELECT convert_from(name::bytea, 'UTF8') FROM given WHERE log = incarnation)
WHERE incarnation = ANY(ARRAY(
    SELECT incarnation FROM {self._logs} WHERE incarnation = ANY(ARRAY(
        SELECT log::bigint FROM given WHERE pg_try_advisory_xact_lock({_NAME_LOCKS}, hash)
    )) FOR UPDATE SKIP LOCKED
))
"""
