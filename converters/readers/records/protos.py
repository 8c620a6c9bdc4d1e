"""Parses tf.train.Example and SequenceExample with protobuf alone."""

import functools
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array

# A feature's list: byte strings, or float32 or int64 numbers.
Flat = list[bytes] | Array

# A map is a repeated pair on the wire, and an Example is a SequenceExample without field 2. One message reads both,
# so that feature lists cannot go unseen.
_MESSAGES = {
    "BytesList": [("value", 1, "REPEATED", "BYTES")],
    "FloatList": [("value", 1, "REPEATED", "FLOAT")],
    "Int64List": [("value", 1, "REPEATED", "INT64")],
    "Feature": [
        ("bytes_list", 1, "OPTIONAL", "BytesList"),
        ("float_list", 2, "OPTIONAL", "FloatList"),
        ("int64_list", 3, "OPTIONAL", "Int64List"),
    ],
    "FeatureList": [("feature", 1, "REPEATED", "Feature")],
    "Entry": [("key", 1, "OPTIONAL", "STRING"), ("value", 2, "OPTIONAL", "Feature")],
    "ListEntry": [("key", 1, "OPTIONAL", "STRING"), ("value", 2, "OPTIONAL", "FeatureList")],
    "Features": [("entries", 1, "REPEATED", "Entry")],
    "FeatureLists": [("entries", 1, "REPEATED", "ListEntry")],
    "Record": [("context", 1, "OPTIONAL", "Features"), ("lists", 2, "OPTIONAL", "FeatureLists")],
    "Side": [("size", 1, "OPTIONAL", "INT64")],
    "Shape": [("sides", 2, "REPEATED", "Side")],
    "Tensor": [
        ("dtype", 1, "OPTIONAL", "INT32"),
        ("shape", 2, "OPTIONAL", "Shape"),
        ("content", 4, "OPTIONAL", "BYTES"),
        ("strings", 8, "REPEATED", "BYTES"),
    ],
}


class Example(NamedTuple):
    features: dict[str, Flat]
    lists: dict[str, list[Flat]]  # a SequenceExample's feature lists


@functools.cache
def record_class(message_name: str = "Record") -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field, number, label, kind in fields:
            typed = f"type: TYPE_{kind}" if kind.isupper() else f'type: TYPE_MESSAGE type_name: ".{kind}"'
            text_format.Parse(f'name: "{field}" number: {number} label: LABEL_{label} {typed}', described.field.add())
    pool = descriptor_pool.DescriptorPool()  # our own, so that TensorFlow can be loaded beside us
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message_name))


def parse(data: bytes | bytearray) -> Example:
    try:
        record = record_class().FromString(data)
    except message.DecodeError as error:
        raise DataError(
            f"it is no tf.train.Example or SequenceExample; it starts with {bytes(data[:16])!r}."
        ) from error
    del data
    if not record.context.entries and not record.lists.entries:
        raise DataError("it holds no features, so it is no episode.")
    limits.check("The number of feature lists", len(record.lists.entries), limits.FIELDS)
    record.DiscardUnknownFields()
    return Example(
        {entry.key: _flat(entry.value) for entry in record.context.entries},
        {entry.key: [_flat(feature) for feature in entry.value.feature] for entry in record.lists.entries},
    )


def _flat(feature: Any) -> Flat:
    if feature.HasField("float_list"):
        # Serialized, the list ends with its values as they lie in memory: far quicker than taking them one by one.
        packed = feature.float_list.SerializeToString()
        return np.frombuffer(packed[len(packed) - 4 * len(feature.float_list.value) :], "<f4")
    if feature.HasField("int64_list"):
        return np.array(feature.int64_list.value, np.int64)
    return list(feature.bytes_list.value)
