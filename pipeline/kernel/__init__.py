"""The C module, and the choice between its variants for each CPU and the reference in NumPy."""

import functools
import os
import warnings

from pipeline.base import arguments

SWITCH = "EPISODE_PIPELINE_EXECUTOR"
REFERENCE = "reference"


@functools.cache
def variants() -> list[str]:
    """By the names that the switch takes, fastest first."""
    try:
        from pipeline.kernel import _kernel
    except ImportError:
        return [REFERENCE]
    return [*_kernel.variants(), REFERENCE]


def chosen_variant() -> str:
    name = os.environ.get(SWITCH) or variants()[0]
    arguments.choice(f"executor in {SWITCH}", name, variants())
    return name


@functools.cache
def warn_once_if_missing() -> None:
    if variants() == [REFERENCE] and not os.environ.get(SWITCH):
        warnings.warn(
            "episode-pipeline was installed without its native kernel, so it reads far more slowly. Install a C "
            "compiler and Python's headers (on Debian: apt install gcc python3-dev), then repeat the command that "
            f"installed it, with `--force-reinstall --no-deps --no-cache-dir`. Set {SWITCH}={REFERENCE} to do without.",
            RuntimeWarning,
            stacklevel=1,
        )
