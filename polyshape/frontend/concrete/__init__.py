"""Traces at concrete sizes, and the templates that let many of them share an executable."""
