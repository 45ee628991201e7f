"""Tracing with symbolic sizes. Every patch of JAX is in this package."""
