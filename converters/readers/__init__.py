"""A folder per family of inputs. Each reader yields episodes; everything after that is shared."""

from converters.readers.example import protos
from converters.readers.records import tfrecord

__all__ = ["protos", "tfrecord"]  # scripts write their own TFRecords with these
