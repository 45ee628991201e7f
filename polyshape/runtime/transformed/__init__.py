"""A model under `jit`, `vmap`, `grad` or another export."""
