"""The loader: its iterator, state, threads and devices."""
