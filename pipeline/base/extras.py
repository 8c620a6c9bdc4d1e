"""The command that installs an extra.

It names the extra's own packages. Asking for `episode-pipeline[extra]` would fetch whatever has that name on an index,
and `.[extra]` needs a clone.
"""

import importlib.metadata
import shlex
import sys

# As in pyproject.toml, which an installed copy lacks.
REQUIREMENTS = {
    "hdf5": ["h5py>=3.11"],
    "inputs": ["h5py>=3.11", "hdf5plugin>=5.0", "numcodecs>=0.14", "pyarrow>=17", "zarr>=3.1.3"],
    "remote": ["fsspec[http]>=2025.3"],
    "s3": ["s3fs>=2025.3"],
    "gcs": ["gcsfs>=2025.3"],
    "azure": ["adlfs>=2024.12"],
    "beam": ["apache-beam>=2.69"],
    "torch": ["torch>=2.4"],
}


def install_command(extra: str) -> str:
    """For this Python, whichever is first on the PATH. An environment that uv made has no pip."""
    if list(importlib.metadata.distributions(name="pip")):
        return shlex.join([sys.executable, "-m", "pip", "install", *REQUIREMENTS[extra]])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *REQUIREMENTS[extra]])
