"""Checks and encodes episodes, and writes them as shards."""
