"""Describes the public surface. `python tests/surface.py FILE` records it for a release."""

import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import click
import gymnasium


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


def describe(value):
    if inspect.isclass(value):
        return {"members": {name: describe(getattr(value, name, None)) for name in members(value)}}
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    return {"arguments": arguments(value)} if is_function else {}


def own_names(module):
    """What it lists in `__all__`, or else what it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    source = inspect.getsource(module)
    return [
        name
        for name in vars(module)
        if not name.startswith("_") and any(f"\n{start}" in source for start in starts(name))
    ]


def starts(name):
    return f"def {name}(", f"class {name}(", f"class {name}:", f"{name} = "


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
    return {
        "modules": {
            path: {name: describe(getattr(module, name)) for name in own_names(module)}
            for path, module in modules.items()
        },
        "commands": dict(commands(modules["nested_q.cli"].main)),
        "environments": sorted(name for name in gymnasium.registry if name.startswith("nested_q/")),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(surface(), sort_keys=True) + "\n")
