"""Jasmine's pickled episodes."""
