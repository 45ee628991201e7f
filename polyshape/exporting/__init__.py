"""Turns traces into saved programs, choosing a strategy for each dimension."""
