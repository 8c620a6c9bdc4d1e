"""Folders of numbered images."""
