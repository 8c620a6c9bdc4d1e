"""Lists a tar's members from their headers, and says which of them cannot be had."""

import contextlib
import io
import posixpath
import statistics
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

from converters.model.inputs import Input
from converters.model.refusals import BadInput
from converters.model.tar import ReadAhead, Tar, Tree, key_of
from pipeline.base import limits
from pipeline.files.local import Local
from pipeline.files.location import RangeStream, Stat

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 20
_THREADS = 16
_COPY = "Copying the tar again may help."
_FAILURES = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError)


class TarListing(NamedTuple):
    tar: Tar
    problems: list[BadInput]


class _Header(NamedTuple):
    name: str
    offset: int
    size: int
    link: str | None = None  # the member that it stands for


class _Headers(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > _LONGEST_HEADER:  # tarfile would allocate whatever a header claims
            raise ValueError
        return super().read(size)


def listed(files: Sequence[Input]) -> Iterator[TarListing]:
    with ThreadPoolExecutor(_THREADS) as pool:
        yield from (map if isinstance(files[0].location, Local) else pool.map)(_listing, files)


def _listing(file: Input) -> TarListing:
    is_local = isinstance(file.location, Local)
    raw = io.FileIO(str(file)) if is_local else RangeStream(ReadAhead(file.location).read, file.size)
    with _Headers(raw) as stream:
        headers, problems = _scan(stream, file)
    tree: Tree = {}
    by_name = {header.name: header for header in headers}
    for header in headers:
        target = header
        for _ in range(limits.NESTING):
            target = target if target.link is None else by_name.get(target.link, target)
        if target.link is not None:
            problem = "it is a link to no file in this tar, and is not followed."
            problems.append(
                BadInput(problem, f"{file}/{header.name}", remedy="tar --dereference packs the file in its place.")
            )
        elif not _add(tree, header.name, (target.offset, target.size)):
            remedy = "Skipping keeps the last. Give each its own name to keep all."
            problems.append(BadInput("the tar has several members of this name.", f"{file}/{header.name}", (), remedy))
    return TarListing(Tar.of(file.location, Stat(False, file.size, file.stamp), tree), problems)


def _add(tree: Tree, name: str, span: tuple[int, int]) -> bool:
    """False if it has replaced another, as unpacking would."""
    *folders, own = name.split("/")
    is_new: bool = True
    for folder in folders:
        if not isinstance(tree.setdefault(folder, {}), dict):
            tree[folder], is_new = {}, False
        tree = tree[folder]
    is_new = is_new and own not in tree
    tree[own] = span
    return is_new


def _scan(stream: IO[bytes], file: Input) -> tuple[list[_Header], list[BadInput]]:
    headers: list[_Header] = []
    problems, end, breaks = [], 0, []  # at each break, so many headers had come
    for info, following in _infos(stream):
        if not _is_blank(stream, end, info.offset):
            problem = f"the header at byte {end:,} is damaged, so the member there is lost."
            problems.append(BadInput(problem, file, remedy=_COPY))
            breaks.append(len(headers))
        name, size, end = _normal(info.name), info.size if info.isreg() else 0, following
        if info.issparse() or name.count("/") > limits.NESTING:
            problem = "it is stored as a sparse file." if info.issparse() else "its folders are nested too deeply."
            problems.append(BadInput(problem, f"{file}/{name}", remedy="Pack it as a plain file to keep it."))
        elif info.offset_data + size > file.size:
            problem = f"the tar is truncated inside this member, after {file.size:,} bytes."
            problems.append(BadInput(problem, f"{file}/{name}", remedy=_COPY))
            return _whole_samples([h for h in headers if key_of(h.name) != key_of(name)], breaks), problems
        elif info.islnk() and _normal(info.linkname) != name:  # as for a file that was named twice
            headers.append(_Header(name, 0, 0, _normal(info.linkname)))
        elif info.issym():
            headers.append(_Header(name, 0, 0, posixpath.normpath(f"{posixpath.dirname(name) or '.'}/{info.linkname}")))
        elif info.isreg() and name:  # folders, devices and pipes hold nothing
            headers.append(_Header(name, info.offset_data, size))
    if end + _BLOCK > file.size or not _is_blank(stream, end, file.size):
        problem = f"it is truncated or damaged at byte {min(end, file.size):,}, or its writer was never closed."
        problems.append(BadInput(problem, file, remedy=_COPY))
        breaks.append(len(headers))
    return _whole_samples(headers, breaks), problems


def _infos(stream: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each with its end. It goes on past damaged headers, and past the ends of tars that were joined with cat."""
    with (
        contextlib.suppress(*_FAILURES),  # what is left unread is then not blank
        tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True, encoding="utf-8") as archive,
    ):
        while (info := archive.next()) and info.size >= 0:
            archive.members.clear()  # type: ignore[attr-defined]
            yield info, archive.offset


def _is_blank(stream: IO[bytes], start: int, stop: int) -> bool:
    for at in range(start, stop, _LONGEST_HEADER):
        stream.seek(at)
        if stream.read(min(_LONGEST_HEADER, stop - at)).strip(b"\0"):
            return False
    return True


def _normal(name: str) -> str:
    """As tar itself does, it takes no path for one that leads out."""
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def _whole_samples(headers: list[_Header], breaks: list[int]) -> list[_Header]:
    """Without the samples beside a break that have fewer members than most: a clip would silently lack its caption."""
    if not breaks or not headers:
        return headers
    counts = Counter(key_of(header.name) for header in headers)
    usual = statistics.median_high(counts.values())
    beside = {key_of(header.name) for at in breaks for header in headers[max(at - 1, 0) : at + 1]}
    return [own for own in headers if (key := key_of(own.name)) not in beside or counts[key] >= usual]
