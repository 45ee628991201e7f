"""Finds the ops of a jaxpr that the CPU kernel can run together, by data flow alone.

1. `flatten` inlines calls, and keeps a repeated op once.
2. `graph` sorts the ops into views, nodes and the rest, by the `facts` about their arrays.
   `decoding` finds narrow weights, `windows` convolutions and poolings, and `picks` embeddings.
3. `recompute` repeats nodes that would otherwise be stored for long.
4. `duplicates` finds the ops that may compute the same numbers.
5. `placement` has `groups` join nodes, until duplicates are all the kernel's or all XLA's.
6. `plans` writes what the kernel does for each group.
7. `schedule` puts all in order.

`work` decides whether that is worthwhile. `running` then takes the schedule through the mask
transform, in place of the jaxpr. `report` says what is left to XLA.
"""
