"""The formats. Each yields episodes; everything after that is shared."""

from converters.readers.records import protos, tfrecord

__all__ = ["protos", "tfrecord"]  # scripts write their own TFRecords with these
