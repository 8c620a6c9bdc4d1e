"""Looks at a finished dataset."""
