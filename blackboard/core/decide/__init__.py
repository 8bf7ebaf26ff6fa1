"""Decisions: plain functions from a batch and a request to events and an answer."""
