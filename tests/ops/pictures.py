import numpy as np
from PIL import Image

from pipeline import Batch


def picture(height, width, channels=3, seed=0):
    """Smooth and colourful, like a photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (channels, height // 6 + 2, width // 6 + 2), np.uint8)
    return np.stack([Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC) for plane in coarse], 2)


def batch_of(rows=4, steps=2, **frames):
    """Each row is some steps of one frame. The arrays are read-only, so no transform can write to them."""
    values = {name: np.broadcast_to(frame, (rows, steps, *frame.shape)) for name, frame in frames.items()}
    return Batch(values, np.arange(rows), 0, dict.fromkeys(values, True))


def difference(found, expected):
    assert np.shape(found) == np.shape(expected)
    return np.abs(np.asarray(found, np.float64) - np.asarray(expected))
