"""Traces a function with symbolic sizes, and records what its Python code assumes of them."""
