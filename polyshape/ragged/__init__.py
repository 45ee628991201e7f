"""Runs a function of one example on a ragged batch, inside any JAX program.

For `ps.vmap`, `tracing.py` traces the function with symbolic sizes, and `plan.py` binds the
op of `op.py` to each trace. JAX differentiates that op by differentiating the trace. Only when it
is lowered does `interpreter.py` lay the examples out: `packed.py` has the ops that run on joined
rows, and every other op runs its mask rule in `lanes.py`.
"""
