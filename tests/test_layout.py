"""What import-linter, which `make lint` runs on the layers, does not check."""

import ast
import tomllib

import pytest
from support import ROOT

SOURCES = sorted(
    path for folder in ("nested_q", "approximators", "envs") for path in (ROOT / folder).rglob("*.py")
)
MODULES = {path.stem for path in SOURCES} | {path.parent.name for path in SOURCES}
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE


def intrusions(source):
    """The private names that a module imports, or reads from an object though it defines none such."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {getattr(node.target, "id", None) for node in nodes if isinstance(node, ast.AnnAssign)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
    used = {node.attr for node in attributes} - own
    used |= {name.name for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names} - MODULES
    return set(filter(is_private, used))


def test_no_module_reaches_into_anothers_private_members():
    assert intrusions("from .a import _b\nmodel._c, self._d, other._d") == {"_b", "_c"}
    found = {path: intrusions(path.read_text(encoding="utf-8")) for path in SOURCES}
    assert not {path: names for path, names in found.items() if names}


def test_few_modules_lie_outside_a_package():
    assert len(list((ROOT / "nested_q").glob("*.py"))) <= 8


@pytest.mark.parametrize("path", [p for p in SOURCES if p.stem == "__init__"], ids=lambda p: p.parent.name)
def test_each_package_says_its_job_and_is_installed(path):
    assert ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))
    name = ".".join(dict.fromkeys(["nested_q", *path.parent.relative_to(ROOT).parts]))
    assert name in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
