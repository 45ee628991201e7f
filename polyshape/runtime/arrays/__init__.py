"""Arrays on devices: where they are, their padding, and the weights."""
