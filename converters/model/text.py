"""The one place where an input's bytes become text."""

import io
import json


def as_text(data: bytes) -> str | None:
    """None unless they are UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def as_saved_text(data: bytes) -> str | None:
    """A file's, with any byte order mark and line ends. None unless it is in UTF-8, -16 or -32."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        return None
