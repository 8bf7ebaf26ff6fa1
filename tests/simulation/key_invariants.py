"""What must hold of takes and claims. The workload has one key to take from and one to claim."""

from collections import Counter, defaultdict

from blackboard import Claim, Fence, Rejected, RejectionCause, TakenValue, events
from tests.simulation.world import require


def mail_by_sequence(log):
    """The value waiting to be taken after each sequence, from 0, or None."""
    mail = [None]
    for event in log:
        value = mail[-1]
        if isinstance(event, events.KeyPut) and event.region == "inbox":
            value = event.value
        elif isinstance(event, events.KeyPushed):
            earlier = value if isinstance(value, list) else [value] if value else []
            value = [*earlier, event.value]
        elif isinstance(event, events.KeyTaken):
            value = None
        mail.append(value)
    return mail


def tokens_by_sequence(log):
    """The live claim's token after each sequence, from 0, or None."""
    tokens = [None]
    for event in log:
        ends = isinstance(event, events.KeyClaimReleased | events.KeyClaimExpired)
        begins = isinstance(event, events.KeyClaimed)
        tokens.append(event.sequence if begins else None if ends else tokens[-1])
    return tokens


def is_claimed(log):
    return tokens_by_sequence(log)[-1] is not None


def a_value_goes_to_one_taker(history):
    mail = mail_by_sequence(history.events)
    takes = [event for event in history.events if isinstance(event, events.KeyTaken)]
    for take in takes:
        require(mail[take.sequence - 1], "a value goes to one taker", take)
    takers = Counter(take.idempotency_key for take in takes)
    require(set(takers.values()) <= {1}, "a take that is sent again takes nothing more", takers)
    for call in history.key_calls:
        if isinstance(call.answer, list) and isinstance(taken := call.answer[0], TakenValue):
            own = getattr(history.events[taken.sequence - 1], "idempotency_key", None) == call.token
            right = taken.value == mail[taken.sequence - 1]
            require(own and right, "a taker gets what its own take removed", call)


def a_claim_keeps_others_out(history):
    tokens = tokens_by_sequence(history.events)
    expires_at = None
    for event in history.events:
        token = tokens[event.sequence - 1]
        if isinstance(event, events.KeyClaimed):
            require(token is None, "a claim keeps others out", event)
        elif isinstance(event, events.KeyClaimExpired):
            require(token and event.at >= expires_at, "a claim lasts its lease", event)
        elif isinstance(event, events.KeyEvent) and event.region == "jobs":
            fence = event.value["fence"] if isinstance(event, events.KeyPut) else token
            live = token and fence == token and event.at < expires_at
            require(live, "only a live claim's token changes its key", event)
        elif isinstance(event, events.RunClosed) and event.outcome == "Settled":
            require(token is None, "a run does not settle under a claim", event)
        if isinstance(event, events.KeyClaimed | events.KeyClaimRenewed):
            expires_at = event.expires_at


def key_calls_were_told_the_truth(history):
    log = history.events
    mail, tokens = mail_by_sequence(log), tokens_by_sequence(log)
    landed = defaultdict(list)
    for event in log:
        if isinstance(event, events.KeyPut | events.KeyPushed):
            landed[event.value["token"]].append(event)
    for call in history.key_calls:
        writes, first = landed[call.token], call.commands[0]
        require(len(writes) <= 1, "no write is doubled", writes)
        if isinstance(call.answer, list):
            for command, answer in zip(call.commands, call.answer, strict=True):
                if not isinstance(command, Fence):
                    event = log[answer.sequence - 1]
                    told = command.operation, getattr(command, "value", None)
                    logged = getattr(event, "operation", None), getattr(event, "value", None)
                    require(told == logged, "no write is lost", call, event)
        elif call.answer is not None:
            require(not writes, "a write reported as not landed is absent", call)
        if isinstance(call.answer, Rejected):
            meanwhile = slice(call.head_before, call.head_after + 1)
            just = {
                RejectionCause.NO_VALUE: None in mail[meanwhile],
                RejectionCause.CLAIMED: isinstance(first, Claim) and any(tokens[meanwhile]),
                RejectionCause.STALE: tokens[call.head_after] != getattr(first, "token", None),
                RejectionCause.RUN_CLOSED: any(isinstance(e, events.RunClosed) for e in log),
            }
            require(just.get(call.answer.cause), "a refusal is true of the log", call)
