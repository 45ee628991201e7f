"""The `polyshape` command."""
