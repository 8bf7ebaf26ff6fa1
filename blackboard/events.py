"""The events of a board's log, as `follow` yields them."""

from blackboard.core.events import (
    Acknowledged,
    AgentRegistered,
    BoardForked,
    Contributed,
    Event,
    PremiseSet,
    RegionDeclared,
    RetryRequested,
    RunClosed,
    RunOpened,
    TurnFailed,
    TurnReleased,
    TurnRenewed,
    TurnStarted,
    WriteEvent,
    WriteRefused,
)

__all__ = [
    "Acknowledged",
    "AgentRegistered",
    "BoardForked",
    "Contributed",
    "Event",
    "PremiseSet",
    "RegionDeclared",
    "RetryRequested",
    "RunClosed",
    "RunOpened",
    "TurnFailed",
    "TurnReleased",
    "TurnRenewed",
    "TurnStarted",
    "WriteEvent",
    "WriteRefused",
]
