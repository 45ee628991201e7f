"""The parts of `ps.jit`."""
