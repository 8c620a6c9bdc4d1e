"""Keeps passwords and tokens out of the text that names a file, and out of what clients say about it."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Hidden = tuple[tuple[str, str], ...]  # what is shown, and what it stands for

# Over HTTP a lone user name is often a token. Elsewhere it is a login, or a container's name.
_LOGIN = re.compile(r"\b(https?://)[^/\s]*@|(://[^/:\s]*):[^/\s]*@")
_QUERY = re.compile(r"\b((?:https?|az|abfss?)://[^?\s]*)(\?[^\s]*=[^\s]*)")
_ENDS_WITH_A_PATH = re.compile(r"[?&]\w*(path|file|dir|folder|prefix|name)=[^&]*$|::", re.IGNORECASE)
_SECRET_OPTION = re.compile("secret|token|password|key|credential|auth|cookie|connection_string|sas", re.IGNORECASE)
_SHORTEST = 6  # a shorter secret would be found in ordinary words


def split(url: str) -> tuple[str, Hidden]:
    """The URL as it may be shown, and what `restore` needs."""
    hidden = []

    def without_login(match: re.Match[str]) -> str:
        hidden.append((match[1] or f"{match[2]}@", match[0]))
        return hidden[-1][0]

    def without_query(match: re.Match[str]) -> str:
        # The digest tells apart files that differ only in their queries.
        hidden.append((f"?hidden-{hashlib.sha256(match[2].encode()).hexdigest()[:12]}", match[2]))
        return match[1] + hidden[-1][0]

    return _QUERY.sub(without_query, _LOGIN.sub(without_login, url)), tuple(hidden)


def ends_with_a_path(query: str) -> bool:
    return bool(_ENDS_WITH_A_PATH.search(query))


def restore(shown: str, hidden: Hidden) -> str:
    """Names that were put after a query go before it, unless the query itself ends with a path."""
    for stand_in, real in hidden:
        if stand_in.startswith("?") and not ends_with_a_path(real) and stand_in in shown:
            folder, _, names = shown.partition(stand_in)
            shown = f"{folder.rstrip('/') if names else folder}{names}{stand_in}"
        shown = shown.replace(stand_in, real, 1)
    return shown


def scrub(text: str, hidden: Hidden, options: Mapping[str, Any]) -> str:
    """Somebody else's message, without the secrets of a URL or of its options."""
    text = split(text)[0]
    of_url = [part for _, real in hidden for part in (real, real.rstrip("@").rpartition(":")[2].lstrip("/"))]
    for secret in (*of_url, *map(unquote, of_url), *secret_values(options)):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "(hidden)")
    return text


def secret_values(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The keys, tokens and passwords among a client's options."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from secret_values(inner, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str):
        yield value.strip()  # a message would show a stray newline escaped
