"""An asyncio-native, event-sourced blackboard for independent agents."""

from blackboard import events
from blackboard.control import observer as _observer
from blackboard.control.clock import Clock, Timer
from blackboard.control.host import Host
from blackboard.control.model import Control, Model
from blackboard.control.opening import attach_model, create_model
from blackboard.core.agent_keys import AgentKeys
from blackboard.core.agents import Agent, AgentBoard, Notification, Scopes, TurnHandler
from blackboard.core.arguments import Duration
from blackboard.core.commands import (
    Claim,
    Command,
    Delete,
    Fence,
    Lock,
    Push,
    Put,
    Release,
    Renew,
    SetPremise,
    Take,
    Unlock,
    Write,
)
from blackboard.core.errors import (
    AccessDeniedError,
    AgentFailedError,
    ArgumentError,
    ArgumentTypeError,
    BlackboardError,
    BoardDeletedError,
    BoardExistsError,
    ContentError,
    DamagedLogError,
    DetachedError,
    DuplicateAgentError,
    DuplicateRegionError,
    FileFormatError,
    IdempotencyKeyError,
    InsideTurnError,
    MissingRulesError,
    PremiseError,
    ReadNotPermittedError,
    RegionKindError,
    RunClosedError,
    SchemaVersionError,
    StoreError,
    StoreUnavailableError,
    UndeclaredRegionError,
    UnknownBoardError,
    UnknownNotificationError,
    UnsetPremiseError,
)
from blackboard.core.extras import MissingExtraError
from blackboard.core.key_reader import KeysReader
from blackboard.core.outcomes import (
    Aborted,
    Completed,
    RunLimits,
    RunOutcome,
    Settled,
    WallClockExpired,
    WriteLimitReached,
)
from blackboard.core.reader import BoardReader
from blackboard.core.regions import Keys, Level, Premise, Region
from blackboard.core.results import (
    BoardChange,
    CommitResult,
    Conflict,
    Contribution,
    KeyEntry,
    KeyState,
    PremiseState,
    Refusal,
    Rejected,
    RejectionCause,
    TakenValue,
    Written,
)
from blackboard.core.rules import (
    Accept,
    AdmissionRule,
    ProposedContribution,
    ProposedKeyWrite,
    ProposedPremiseWrite,
    ProposedWrite,
    Reject,
    Rules,
    TerminationDecision,
    TerminationPredicate,
)
from blackboard.history.boards import BoardInfo, delete_board, list_boards
from blackboard.history.causes import Cause, Explanation, why
from blackboard.history.differences import BoardDiff, Difference, diff
from blackboard.history.dumps import KeysFile, dump_keys, load_keys
from blackboard.history.exports import export_board
from blackboard.history.follow import follow
from blackboard.history.forking import fork
from blackboard.history.imports import import_board
from blackboard.history.replay import replay
from blackboard.history.verifying import verify
from blackboard.stores.base import Store
from blackboard.stores.memory import InMemoryStore
from blackboard.stores.mongodb import MongoStore
from blackboard.stores.postgres import PostgresStore
from blackboard.stores.sqlite import SqliteStore
from blackboard.stores.urls import open_store
from blackboard.telemetry import find_open_telemetry as _find_open_telemetry

_observer.finders.append(_find_open_telemetry)

__all__ = [
    "Aborted",
    "Accept",
    "AccessDeniedError",
    "AdmissionRule",
    "Agent",
    "AgentBoard",
    "AgentFailedError",
    "AgentKeys",
    "ArgumentError",
    "ArgumentTypeError",
    "BlackboardError",
    "BoardChange",
    "BoardDeletedError",
    "BoardDiff",
    "BoardExistsError",
    "BoardInfo",
    "BoardReader",
    "Cause",
    "Claim",
    "Clock",
    "Command",
    "CommitResult",
    "Completed",
    "Conflict",
    "ContentError",
    "Contribution",
    "Control",
    "DamagedLogError",
    "Delete",
    "DetachedError",
    "Difference",
    "DuplicateAgentError",
    "DuplicateRegionError",
    "Duration",
    "Explanation",
    "Fence",
    "FileFormatError",
    "Host",
    "IdempotencyKeyError",
    "InMemoryStore",
    "InsideTurnError",
    "KeyEntry",
    "KeyState",
    "Keys",
    "KeysFile",
    "KeysReader",
    "Level",
    "Lock",
    "MissingExtraError",
    "MissingRulesError",
    "Model",
    "MongoStore",
    "Notification",
    "PostgresStore",
    "Premise",
    "PremiseError",
    "PremiseState",
    "ProposedContribution",
    "ProposedKeyWrite",
    "ProposedPremiseWrite",
    "ProposedWrite",
    "Push",
    "Put",
    "ReadNotPermittedError",
    "Refusal",
    "Region",
    "RegionKindError",
    "Reject",
    "Rejected",
    "RejectionCause",
    "Release",
    "Renew",
    "Rules",
    "RunClosedError",
    "RunLimits",
    "RunOutcome",
    "SchemaVersionError",
    "Scopes",
    "SetPremise",
    "Settled",
    "SqliteStore",
    "Store",
    "StoreError",
    "StoreUnavailableError",
    "Take",
    "TakenValue",
    "TerminationDecision",
    "TerminationPredicate",
    "Timer",
    "TurnHandler",
    "UndeclaredRegionError",
    "UnknownBoardError",
    "UnknownNotificationError",
    "Unlock",
    "UnsetPremiseError",
    "WallClockExpired",
    "Write",
    "WriteLimitReached",
    "Written",
    "attach_model",
    "create_model",
    "delete_board",
    "diff",
    "dump_keys",
    "events",
    "export_board",
    "follow",
    "fork",
    "import_board",
    "list_boards",
    "load_keys",
    "open_store",
    "replay",
    "verify",
    "why",
]
