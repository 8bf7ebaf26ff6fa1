"""The board as a language model's tools. Nothing here calls a model."""

from blackboard.tools.toolset import ToolResult, ToolSet

__all__ = ["ToolResult", "ToolSet"]
