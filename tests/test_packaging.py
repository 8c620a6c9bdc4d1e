"""pyproject.toml declares what the code needs."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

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
    assert imported - OWN - sys.stdlib_module_names - provided == set()
