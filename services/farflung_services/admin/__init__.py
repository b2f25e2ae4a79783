"""Seeing a run and steering it."""
