"""Bucket policies, padding and the mask transform. Internal; `ps.buckets` has the policies."""
