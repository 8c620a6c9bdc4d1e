"""Measures the loader and the converter beside their peers. Run `make bench`; docs/benchmarks.md has the method."""
