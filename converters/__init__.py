"""Converts episodes from other formats into a dataset, and checks the result. Nothing here imports TensorFlow."""

from converters.episode import Episode
from converters.report import Converted
from converters.run import convert
from converters.verification import Verdict, verify

__all__ = ["Converted", "Episode", "Verdict", "convert", "verify"]
