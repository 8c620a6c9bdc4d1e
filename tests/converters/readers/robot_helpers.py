"""What the tests of whole datasets share."""

import re
import shlex

import converters
from pipeline import EpisodeSource
from tests.helpers import episodes


def convert(given, out=None, **options):
    (report,) = converters.convert(given, out or given.parent / "out", **{"workers": 1, "overwrite": True, **options})
    return "\n".join(report.notes), EpisodeSource(report.path)


def advised(given, out, problem):
    """Follows the first suggestion of the refusal, as a newcomer would."""
    call = ["convert", given, "--out", out, "--workers", 1]
    refusal = episodes(*call)
    assert refusal.status and re.search(problem, refusal.err), refusal.err
    flags = re.search(r"Pass (--.*?), which gives", " ".join(refusal.err.split()))[1]
    assert episodes(*call, *shlex.split(flags)).status == 0
    return EpisodeSource(out)
