"""Finds the ops of a jaxpr that the CPU kernel can run together, by data flow alone.

1. `flatten` inlines calls.
2. `graph` sorts the ops into views, nodes and the rest.
3. `recompute` repeats nodes that would otherwise be stored for long.
4. `groups` joins nodes.
5. `plans` writes what the kernel does for each group.
6. `schedule` puts all in order.

`work` decides whether that is worthwhile. The mask transform then runs the schedule in place of the
jaxpr, with `running` for each call of the kernel.
"""
