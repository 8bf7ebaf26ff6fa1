"""An asyncio-native, event-sourced blackboard for independent agents."""

from blackboard import events
from blackboard.control.clock import Clock
from blackboard.control.host import Host
from blackboard.control.model import Control, Model
from blackboard.control.opening import attach_model, create_model
from blackboard.core.agents import Agent, AgentBoard, Notification
from blackboard.core.commands import Command, SetPremise, Write
from blackboard.core.errors import (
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
from blackboard.core.regions import Level, Premise, Region
from blackboard.core.results import (
    BoardChange,
    Conflict,
    Contribution,
    PremiseState,
    Rejected,
    RejectionCause,
    Written,
)
from blackboard.core.rules import (
    Accept,
    AdmissionRule,
    ProposedContribution,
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
from blackboard.history.exports import export_board
from blackboard.history.follow import follow
from blackboard.history.forking import fork
from blackboard.history.imports import import_board
from blackboard.history.replay import replay
from blackboard.history.verifying import verify
from blackboard.stores.base import Store
from blackboard.stores.memory import InMemoryStore
from blackboard.stores.sqlite import SqliteStore
from blackboard.stores.urls import open_store

__all__ = [
    "Aborted",
    "Accept",
    "AdmissionRule",
    "Agent",
    "AgentBoard",
    "AgentFailedError",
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
    "Clock",
    "Command",
    "Completed",
    "Conflict",
    "ContentError",
    "Contribution",
    "Control",
    "DamagedLogError",
    "DetachedError",
    "Difference",
    "DuplicateAgentError",
    "DuplicateRegionError",
    "Explanation",
    "FileFormatError",
    "Host",
    "IdempotencyKeyError",
    "InMemoryStore",
    "InsideTurnError",
    "Level",
    "MissingExtraError",
    "MissingRulesError",
    "Model",
    "Notification",
    "Premise",
    "PremiseError",
    "PremiseState",
    "ProposedContribution",
    "ProposedPremiseWrite",
    "ProposedWrite",
    "ReadNotPermittedError",
    "Region",
    "RegionKindError",
    "Reject",
    "Rejected",
    "RejectionCause",
    "Rules",
    "RunClosedError",
    "RunLimits",
    "RunOutcome",
    "SchemaVersionError",
    "SetPremise",
    "Settled",
    "SqliteStore",
    "Store",
    "StoreError",
    "StoreUnavailableError",
    "TerminationDecision",
    "TerminationPredicate",
    "UndeclaredRegionError",
    "UnknownBoardError",
    "UnknownNotificationError",
    "UnsetPremiseError",
    "WallClockExpired",
    "Write",
    "WriteLimitReached",
    "Written",
    "attach_model",
    "create_model",
    "delete_board",
    "diff",
    "events",
    "export_board",
    "follow",
    "fork",
    "import_board",
    "list_boards",
    "open_store",
    "replay",
    "verify",
    "why",
]
