"""The `blackboard` command."""

from blackboard.cli.app import main

__all__ = ["main"]
