"""An iterator's state as a file in an Orbax checkpoint."""

import json
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from pipeline.base import jsonfile
from pipeline.base.errors import DataError

_FILE = "state.json"


def read_state(directory: Any) -> dict[str, Any]:
    """Reads our file, or any one of Grain's, which has a file per process. All processes have the same state."""
    directory = epath.Path(directory)
    names = sorted(file.name for file in directory.iterdir()) if directory.exists() else []
    for name in names:
        if name == _FILE or (name.startswith("process_") and name.endswith(".json")):
            return jsonfile.parse_object((directory / name).read_bytes(), directory / name)
    raise DataError(f"{directory} holds no iterator state. Start at the model's step with loader.iter_from(step).")


def write_state(directory: Any, state: dict[str, Any]) -> None:
    if ocp.multihost.is_primary_host(0):
        (directory / _FILE).write_text(json.dumps(state, indent=1))
