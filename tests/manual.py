"""Runs the examples of a page of the manual, and holds them to the output that the page shows.

docs/contributing.md says which blocks run.
"""

import contextlib
import importlib.util
import io
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT, episodes

DOCS = ROOT / "docs"
_BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_ADDRESS = re.compile(r"127\.0\.0\.1:\d+")


def examples(page):
    """The (language, file name, code, output) of each block that runs."""
    return [block for block in _BLOCK.findall(page.read_text()) if block[0] in ("python", "console")]


def run(page):
    """Runs the blocks in order, in the current folder. Returns the names that they define."""
    names = {"__name__": "page"}
    for language, file, code, output in examples(page):
        if "import torch" in code and not importlib.util.find_spec("torch"):
            continue
        if file:
            Path(file).write_text(code)
        elif language == "console":
            for command, shown in _COMMAND.findall(code):
                assert_shows(shown, _output_of(command))
        else:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, f"<{page.name}>", "exec"), names)
            comments = re.findall(r"^ *print\(.*\)  # (.*\n)", code, re.MULTILINE)
            assert_shows(output or "".join(comments), printed.getvalue())
    return names


def assert_shows(shown, found):
    """In `shown`, "..." stands for any part of a line, and a line of only "..." for any lines.

    Paths are shown from the current folder, so a table's columns may be wider than shown.
    """
    shown, found = (re.sub(r"(?<=\S)  +", "  ", text.replace(f"{Path.cwd()}/", "")) for text in (shown, found))
    pattern = ""
    for line in shown.splitlines():
        pattern += r"(?:.*\n)*" if line.strip() == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
    assert re.fullmatch(pattern, found), f"The page shows:\n{shown}\nbut the output is:\n{found}"


def _output_of(command):
    if command.startswith("episodes "):
        alone = ["--workers", "1"] if command.startswith("episodes convert") else []  # to start no process
        result = episodes(*shlex.split(command)[1:], *alone)
        assert result.status == command.startswith("episodes audit"), result.err
        return result.out
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)}
    shell = ["bash", "-c", _ADDRESS.sub(_free_address(), command)]
    result = subprocess.run(shell, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    return result.stdout


def _free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
