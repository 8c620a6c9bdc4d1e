"""Sorts the errors of all clients into those that may pass and those that will not."""

import errno
import ftplib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.files.clients.base import LastingError

_LASTING = (
    *(LastingError, IsADirectoryError, NotADirectoryError, FileExistsError, ftplib.error_perm),
    *(NotImplementedError, TypeError, KeyError, AttributeError, AssertionError, ImportError, ValueError, Warning),
)
_LASTING_ERRNOS = (errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.ENOTEMPTY, errno.ENAMETOOLONG)
_LASTING_TEXT = re.compile(
    "InvalidCertificate|CERTIFICATE_VERIFY_FAILED|InvalidContentType|WRONG_VERSION_NUMBER"  # TLS
    "|BareRedirect|TooManyRedirects|BadScheme|builder error|InvalidUri|InvalidHeaderValue|future panicked"
    "|^Bad Request|requester pays|Seek before start"
)
# obstore's names for replies that it will not take, however often they come.
_BAD_HEADER = re.compile(
    r"\b(BadHeader|InvalidMetadata|(Missing|Invalid)(Etag|LastModified|Content(Length|Range))|(No|Parse)ContentRange"
    r"|Invalid(CacheControl|Content(Disposition|Encoding|Language)|ContentType(?= \{)))\b"
)
_STALE_KEYS = re.compile("Expired|InvalidToken|TokenRefreshRequired|InvalidAccessKeyId|SignatureDoesNotMatch")
_REFUSED_CLASS = re.compile("Credential|Authenticat|ProfileNotFound|SSO|TokenRetrieval")
# Where obstore looks last for credentials. Outside a cloud, nothing answers there.
_METADATA_SERVICE = re.compile("latest/api/token|computeMetadata/v1|metadata/identity")
_STATUS = re.compile(r"status code: (\d{3})")
_PAST_THE_END = re.compile("StartTooLarge|InvalidRange")
_PASSING_STATUSES = (408, 425, 429, 499)


class Failure(NamedTuple):
    kind: type[OSError]
    may_pass: bool
    text: str


def judge(error: Exception) -> Failure:
    status, text = status_of(error), summary(error)
    if status in (401, 403) or _is_refusal(error) or (status == 400 and has_stale_keys(error)):
        return Failure(PermissionError, False, f"access is refused ({text}). Check the credentials and their rights")
    # fsspec's HTTP and FTP clients say "not found" whatever went wrong, with the truth as the cause.
    is_disguised = isinstance(error.__cause__, OSError | TimeoutError) or "Disconnected" in repr(error.__cause__)
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not status and not is_disguised):
        return Failure(FileNotFoundError, False, "it does not exist")
    if status:
        may_pass = (status >= 500 and status != 501) or status in _PASSING_STATUSES or "RequestTimeout" in text
        return Failure(OSError, may_pass, text)
    return Failure(OSError, not _lasts(error), text)


def _lasts(error: BaseException) -> bool:
    if isinstance(error, json.JSONDecodeError):  # a reply that was cut short
        return False
    by_class = isinstance(error, _LASTING) or getattr(error, "errno", None) in _LASTING_ERRNOS
    return by_class or bool(_LASTING_TEXT.search(f"{error}\n{type(error).__name__}") or bad_header(error))


def bad_header(error: BaseException) -> str | None:
    """What obstore finds wrong with the headers of a reply, if that is the error."""
    found = _BAD_HEADER.search(str(error).partition("Debug source:")[2])
    return found[0] if found else None


def has_stale_keys(error: Exception) -> bool:
    """Whether the store finds fault with the credentials themselves, and not with their rights."""
    return status_of(error) == 401 or any(_STALE_KEYS.search(str(cause)) for cause in _causes(error))


def lacks_credentials(error: Exception) -> bool:
    return bool(_METADATA_SERVICE.search(str(error)))


def is_conflict(error: Exception) -> bool:
    """Whether a conditional write was refused because the file exists, or is being written."""
    return isinstance(error, FileExistsError) or status_of(error) in (409, 412)


def is_not_implemented(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or status_of(error) == 501 or "NotImplemented" in str(error)


def is_past_the_end(error: Exception) -> bool:
    """Whether a range was refused because the file ends before it."""
    return status_of(error) == 416 or bool(_PAST_THE_END.search(str(error)))


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error. Each library keeps it in a place of its own."""
    for cause in _causes(error):
        for code in _codes(cause):
            if isinstance(code, int) and 300 <= code < 600:
                return code
    return None


def _codes(error: BaseException) -> Iterator[object]:
    response = getattr(error, "response", None)
    yield getattr(error, "status", None)
    yield getattr(response, "status_code", None)
    if isinstance(response, dict):
        yield response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    yield vars(error).get("code")
    yield from map(int, _STATUS.findall(str(error)))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_refusal(error: Exception) -> bool:
    by_class = isinstance(error, PermissionError) or _REFUSED_CLASS.search(type(error).__name__)
    return bool(by_class) or str(error).startswith(("Forbidden", "530 "))  # gcsfs's words, and FTP's


def summary(error: Exception) -> str:
    """One line. Of a store's reply it keeps the code and message only, since the rest may echo credentials."""
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
        return summary(error.__cause__)
    text, _, details = str(error).partition("\n\nDebug source:")
    if isinstance(error, LastingError):
        return text
    if isinstance(error, TimeoutError) or "kind: Timeout" in details:
        return "the server did not answer in time"
    if status := re.search(r"status code: (\d{3}[\w ]*)", text):
        return ": ".join([f"HTTP {status[1]}", *re.findall(r"<(?:Code|Message)>([^<\n]*)", text)])
    reasons = re.findall(r'message: "([^"]*)"|(InvalidCertificate\(\s*\w+)', details)
    first_line = re.sub(r"^Generic \w+ error: (Error performing \w+ \S+ in \S+ - )?", "", text.partition("\n")[0])
    words = [first_line if details else f"{type(error).__name__}: {first_line}", *map("".join, reasons)]
    return " ".join(": ".join(words).split())[:400].rstrip(".: ")
