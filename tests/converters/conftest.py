import contextlib
import importlib
import re
from dataclasses import replace

import pytest

import pipeline
from converters.conversion import advice, suggestions
from pipeline.files.paths import locate

_FIRST = re.compile(r"Pass --.*?, which gives ([\d,]+) episodes? of [\d, to]+ steps?( from a sample)?")


@pytest.fixture(autouse=True)
def _advice_is_followed(monkeypatch, tmp_path_factory):
    """Whenever a test meets a refusal with tried advice, a whole conversion must keep that advice's promise."""
    module = importlib.import_module("converters.conversion.convert")
    convert, tried, calls = module._convert, advice.tried, []

    def follow(message, request, options, found, sources, _):
        match = _FIRST.search(message)
        if not match or request.transform or request.append or match[2]:
            return
        out, flags = tmp_path_factory.mktemp("followed"), suggestions.within(match[0])[0].flags
        request = replace(request, out=out, workers=1, task=None, runner=None, beam_options=(), dry_run=False)
        reports = convert(request, suggestions.applied(options, flags), found, sources, locate(out))
        assert f"{sum(report.episodes for report in reports):,}" == match[1], message

    @contextlib.contextmanager
    def followed(options, run):
        try:
            with tried(options, run):
                yield
        except (pipeline.UsageError, pipeline.DataError) as error:
            try:
                follow(str(error), *calls[-1])
            except ValueError as second:
                pytest.fail(f"{error}\nFollowing that gave: {second}")
            raise

    monkeypatch.setattr(module, "_convert", lambda *arguments: (calls.append(arguments), convert(*arguments))[1])
    monkeypatch.setattr(advice, "tried", followed)
