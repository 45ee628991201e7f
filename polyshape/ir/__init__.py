"""Frozen data that the front end, the compiler, the runtime and the file format share."""
