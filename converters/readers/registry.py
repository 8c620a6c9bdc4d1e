"""Every format. The first to claim a file gets it."""

from typing import Any

from converters.model.episode import Reader
from converters.model.format import Format
from converters.readers import own
from converters.readers.dataset import DATASET
from converters.readers.hdf5.format import HDF5
from converters.readers.images.format import IMAGES
from converters.readers.lerobot.format import LEROBOT
from converters.readers.minari.format import MINARI
from converters.readers.numpy.format import NUMPY, PICKLES
from converters.readers.records.format import RECORDS
from converters.readers.videos.format import ANIMATIONS, VIDEOS
from converters.readers.zarr.format import ZARR

# Whole datasets come first, and then videos and images, of which there can be too many to open. The rest go by content.
FORMATS: tuple[Format[Any], ...] = (
    DATASET,
    LEROBOT,
    ZARR,
    MINARI,
    VIDEOS,
    ANIMATIONS,
    IMAGES,
    RECORDS,
    PICKLES,
    NUMPY,
    HDF5,
)


def formats(reader: Reader | None) -> tuple[Format[Any], ...]:
    return (DATASET, own.format_of(reader)) if reader else FORMATS
