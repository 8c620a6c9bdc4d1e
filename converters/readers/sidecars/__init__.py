"""Captions, descriptions and logs beside videos and photos."""
