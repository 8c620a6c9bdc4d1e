"""Sizes past which input is refused before anything is allocated for it."""

from pipeline.base.errors import DataError

RECORD_BYTES = 2**31 - 1  # what protobuf can parse
VALUE_BYTES = 2**30  # one step of one field, decompressed
IMAGE_PIXELS = 2**26
FIELDS = 4096
NESTING = 32
ATTRIBUTE_NESTING = 100
JSON_BYTES = 2**28
STEPS = 2**40 - 1  # of one episode
SAMPLES = 2**62
WINDOW_STEPS = 2**24
WINDOW_ENTRIES = 2**20  # in a list of offsets or of strides
BATCH_ROWS = 2**24
PARTS = 2**20


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise DataError(
            f"{what} is {found:,}, above the limit of {limit:,}. The data is damaged, or must be cut into "
            "smaller pieces."
        )
