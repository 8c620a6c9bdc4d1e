"""The one place where an input's bytes become text."""


def as_text(data: bytes) -> str | None:
    """None unless they are UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
