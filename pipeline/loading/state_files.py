"""An iterator's state as a file in an Orbax checkpoint."""

import json
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from pipeline.base import jsonfile
from pipeline.base.errors import DataError

_FILE = "state.json"


def read_state(directory: Any) -> dict[str, Any]:
    directory = epath.Path(directory)
    names = _state_files(directory) if directory.exists() else []
    if not names:
        raise DataError(f"{directory} holds no iterator state. Start at the model's step with loader.iter_from(step).")
    file = directory / names[0]
    return jsonfile.parse_object(file.read_bytes(), file)


def write_state(directory: Any, state: dict[str, Any]) -> None:
    """Orbax does not say which processes save, or whether they share a disk. So each makes sure of a state."""
    text = json.dumps(state, indent=1)
    if ocp.multihost.is_primary_host(0):
        (directory / _FILE).write_text(text)
    elif directory.exists() and not _state_files(directory):
        # Under a name of its own, since another process may be writing too.
        (directory / f"process_{jax.process_index()}-of-{jax.process_count()}.json").write_text(text)


def _state_files(directory: Any) -> list[str]:
    """Ours, or Grain's, which are one per process. All processes have the same state."""
    names = sorted(file.name for file in directory.iterdir())
    return [name for name in names if name == _FILE or (name.startswith("process_") and name.endswith(".json"))]
