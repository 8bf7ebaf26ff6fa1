"""Agents as their own services: the server application, its client, and pushed notifications."""

from blackboard.core.extras import needs_extra

with needs_extra("http", "blackboard.http"):
    from blackboard.http.access import BearerTokens, Credential
    from blackboard.http.app import create_app
    from blackboard.http.client import BoardClient
    from blackboard.http.errors import RemoteError
    from blackboard.http.notifier import HttpNotifier

__all__ = ["BearerTokens", "BoardClient", "Credential", "HttpNotifier", "RemoteError", "create_app"]
