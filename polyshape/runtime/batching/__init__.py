"""Several requests in one run: `map`, and a decoder's slots."""
