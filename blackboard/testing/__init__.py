"""For tests of agents and stores."""

from blackboard.testing.clock import ManualClock

__all__ = ["ManualClock"]
