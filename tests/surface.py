"""Describes what the user docs show. `python tests/surface.py FILE` records it for a release."""

import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import click
import gymnasium
import yaml

ROOT = Path(__file__).parents[1]
DOCS = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
_, _REFERENCE = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["plugins"]
LEFT_OUT = "|".join(one[1:] for one in _REFERENCE["mkdocstrings"]["handlers"]["python"]["options"]["filters"])


def shows(pattern):
    return bool(re.search(rf"(?<![\w-])(?:{pattern})(?![\w-])", DOCS, re.MULTILINE))


def public_modules(package):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def arguments(function):
    """[name, kind, default], in order."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("nested_q")


def members(kind):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_") or name in ("__init__", "__call__"))


def shows_flag(flag):
    """Or the argument that it is named after."""
    return shows(f"{flag}|`{flag.lstrip('-').replace('-', '_')}")


def shows_member(kind, name):
    """The API reference has every member with a docstring, unless it is told to leave them out."""
    if name == "__call__":
        return True
    if name == "__init__":
        return "Args:" in (kind.__doc__ or "") or f"{kind.__name__}(" in DOCS
    if f"{kind.__name__}\n    options:\n      members: false" in DOCS or re.search(LEFT_OUT, name):
        return False
    member = getattr(kind, name, None)
    function = getattr(member, "fget", None) or getattr(member, "func", member)
    sources = "".join(inspect.getsource(base) for base in kind.__mro__ if is_ours(base))
    has_docstring = re.search(rf'^    {name}\b.*\n    """', sources, re.MULTILINE) or (
        inspect.isroutine(function) and is_ours(function) and function.__doc__
    )
    return bool(has_docstring) or shows(rf"\w*[.`]{name}")


def describe(value):
    if inspect.isclass(value):
        shown = [name for name in members(value) if shows_member(value, name)]
        return {"members": {name: describe(getattr(value, name, None)) for name in shown}}
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    return {"arguments": arguments(value)} if is_function else {}


def shown_names(module):
    """Those that a page imports from this module or names through it, or all if the reference has it."""
    path = module.__name__
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == path]
    names = [name for name in getattr(module, "__all__", defined) if not name.startswith("_")]
    if shows(f"^::: {path}$"):
        return names
    # The pages leave out "nq." before a warning's name.
    ways = [rf"{path}\.", rf"{path.replace('nested_q', 'nq')}\.", rf"from {path} import [\w, ]*\b"]
    return [name for name in names if shows(f"(?:{'|'.join(ways)}){name}" if "." in path else name)]


def commands(command, path="nested-q"):
    """Each command's flags and positional arguments, with what they accept."""
    flags = {}
    for one in command.params:
        info = one.to_info_dict()
        flag = {key: info[key] for key in ("required", "nargs", "multiple")}
        flag |= {"default": str(info["default"]), "choices": list(info["type"].get("choices", ()))}
        flags |= dict.fromkeys([*one.opts, *one.secondary_opts] * isinstance(one, click.Option), flag)
    positional = [one.name for one in command.params if isinstance(one, click.Argument)]
    yield path, {"flags": flags, "positional": positional}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def surface():
    # An editable install maps the last two from other folders, where a search of the first misses them.
    packages = map(importlib.import_module, ("nested_q", "nested_q.approximators", "nested_q.envs"))
    modules = {module.__name__: module for package in packages for module in public_modules(package)}
    named = {path: names for path, module in modules.items() if (names := shown_names(module))}
    return {
        "modules": {
            path: {name: describe(getattr(modules[path], name)) for name in names}
            for path, names in named.items()
        },
        "commands": {
            path: own | {"flags": {flag: one for flag, one in own["flags"].items() if shows_flag(flag)}}
            for path, own in commands(modules["nested_q.cli"].main)
            if shows(path.split()[-1])
        },
        "environments": sorted(
            name
            for name, spec in gymnasium.registry.items()
            if spec.namespace == "nested_q" and shows(f"{spec.name}(-v{spec.version})?")
        ),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(surface(), sort_keys=True) + "\n")
