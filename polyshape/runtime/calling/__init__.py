"""From a call's shapes to its buckets, and on to its results."""
