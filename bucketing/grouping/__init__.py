"""Finds the ops of a jaxpr that the CPU kernel can run together, by data flow alone.

`flatten` inlines calls. `graph` sorts the ops into views, nodes and the rest. `recompute` repeats
cheap ones that would otherwise be stored, `groups` joins nodes, `plans` writes what the kernel does for each group, and `schedule` puts all in order. The mask
transform runs a schedule in place of the jaxpr.
"""
