"""Measurements of arena beside its peers. Run them with `make bench`."""
