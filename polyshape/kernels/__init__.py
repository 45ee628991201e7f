"""The CPU kernels, which compute only the true sizes of padded arrays. `native/` is their C++."""
