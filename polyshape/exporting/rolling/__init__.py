"""Finds a stack of identical layers in a padded program, and makes one step that runs any of them.

`polyshape/runtime/rolled.py` says why, and runs the steps.
"""
