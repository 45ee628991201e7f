"""Where compiled code comes from: memory, a file, a cache or a compile."""
