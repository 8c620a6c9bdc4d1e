"""pyproject.toml declares what the code needs."""

import ast
import importlib.metadata
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pipeline
from pipeline.base import extras
from tests.helpers import ROOT, episodes

OWN = {"pipeline", "converters"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def imported_on_load(file):
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_package_that_a_module_imports_is_declared():
    requirements = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["remote"]]  # fsspec's module is lazy
    declared = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    provided = {
        package for package, names in packages_distributions().items() if declared & set(map(canonicalize_name, names))
    }
    imported = {package for own in OWN for file in (ROOT / own).rglob("*.py") for package in imported_on_load(file)}
    assert imported - OWN - sys.stdlib_module_names - provided == {"torch"}  # import-linter keeps it in pipeline.torch


def test_the_advice_for_an_extra_names_what_the_extra_installs():
    offered = PROJECT["optional-dependencies"]
    assert {name: offered[name] for name in offered.keys() - {"dev", "examples"}} == extras.REQUIREMENTS


@pytest.mark.parametrize("has_pip", [True, False])
def test_the_advice_installs_into_this_python_and_never_names_this_package(has_pip, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my envs/bin/python")
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name] * has_pip)
    tool = [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "--python", sys.executable]
    assert shlex.split(extras.install_command("remote")) == [*tool, *PROJECT["optional-dependencies"]["remote"]]
    assert not any(PROJECT["name"] in extras.install_command(extra) for extra in extras.REQUIREMENTS)


def test_the_command_and_the_changelog_have_the_version():
    assert episodes("--version").out == f"episode-pipeline {pipeline.__version__}\n"
    assert f"\n## {pipeline.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
