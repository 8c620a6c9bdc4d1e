"""Says which video a dataset has left in its inputs."""

from collections import Counter
from typing import Any

from converters.conversion.terminal import counted, size_text
from pipeline.base.errors import some
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Contents


def describe(contents: Contents, source: EpisodeSource) -> dict[str, Any] | None:
    """The files in each folder, and the steps of each field."""
    roots = Counter(root for root, _ in {(file.root.path, file.name) for file in source.table.linked_files()})
    steps = {name: tally["linked_steps"] for name, tally in contents.video.items() if "linked_steps" in tally}
    return {"roots": dict(sorted(roots.items())), "bytes": contents.linked_bytes, "steps": steps} if roots else None


def lines(about: dict[str, Any] | None) -> list[str]:
    if not about:
        return []
    files = f"{counted(sum(about['roots'].values()), 'file')} in {some(about['roots'])}"
    return [f"It is linked: {size_text(about['bytes'])} of its video stays in {files}. Keep those files."]


def copied(about: dict[str, Any] | None, source: EpisodeSource) -> list[str]:
    """For a conversion with --link."""
    steps, linked = int(source.lengths.sum()), about["steps"] if about else {}
    images = [name for name, field in source.fields.items() if field.is_image and field.per_step]
    rest = [n + f" ({steps - linked[n]:,} steps)" if n in linked else n for n in images if linked.get(n, 0) < steps]
    rule = "--link takes only H.264, HEVC, VP9 and AV1 in MP4 files, whose frames stay unchanged."
    return [f"Copied, not linked: {some(rest, 50) or 'everything'}. {rule}"] if rest or not about else []
