"""Batches, and the transforms that users list."""
