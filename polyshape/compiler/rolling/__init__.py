"""Finds a stack of identical layers in a padded program, and makes one step that runs any of them.

`polyshape.ir.program.Rolled` says why.
"""
