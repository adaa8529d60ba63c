"""Submits, observes, scales and stops runs."""
