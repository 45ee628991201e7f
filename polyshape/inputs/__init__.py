"""What a function takes: argument trees, axis specs, and binding a call to sizes."""
