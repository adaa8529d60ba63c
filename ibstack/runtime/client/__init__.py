"""Joins a client to a run."""
