"""Advice for a missing path that may be a dataset's name on the Hugging Face Hub. Nothing is contacted."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator

from pipeline.base.errors import NotFoundError

# Not a path into the usual folders, nor a file's name: a dot may only come before a number, as in droid_1.0.1.
_NAME = re.compile(r"(?!data/|datasets/)\w[\w-]*/\w(?:[\w-]|\.\d)*", re.ASCII)


@contextlib.contextmanager
def advising(paths: object, out: str | None = None) -> Iterator[None]:
    """Adds the advice to an error about a missing path. `paths` are as the user gave them; `out` is a converter's."""
    try:
        yield
    except NotFoundError as error:
        listed = paths if isinstance(paths, list | tuple) else [paths]
        texts = [os.fspath(path) for path in listed if isinstance(path, str | os.PathLike)]
        names = [text for text in texts if _NAME.fullmatch(text) and not os.path.lexists(text)]
        if not names:
            raise
        target = out or f"data/{os.path.basename(names[0])}"
        commands = [["hf", "download", name, "--repo-type", "dataset", "--local-dir", name] for name in names]
        commands.append(["episodes", "convert", *texts, "--out", target, "--link"])
        opening = "" if out else f", and then open {target}"
        raise NotFoundError(
            f"{error} If {names[0]} is a dataset on the Hugging Face Hub, download and link it{opening} "
            "(`hf` comes with the package huggingface_hub):" + "".join(f"\n  {shlex.join(c)}" for c in commands)
        ) from None
