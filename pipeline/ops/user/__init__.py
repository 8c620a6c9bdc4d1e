"""Runs transforms that users have written, and holds them to what a loader promises of its batches."""
