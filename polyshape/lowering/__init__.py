"""Dimension algebra, lifting, refinement and the XLA back end. Internal."""
