"""A program that follows a release's user docs keeps working: what they show may grow, but not move."""

import importlib
import inspect
import json

import gymnasium
import pytest
from support import ROOT
from surface import arguments, commands, members

from nested_q.cli import main

RELEASES = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("tests/fixtures/surface/*.json")}
NEW_DEFAULTS, REPLACED = {"gamma", "--gamma", "rule_depth", "--jobs"}, {"nested_q.Choice.lead"}
"""CHANGELOG.md gives the upgrade step for each."""


def released(part):
    return [
        pytest.param(name, described, id=f"{release}-{name}")
        for release, surface in RELEASES.items()
        for name, described in surface[part].items()
    ]


def broken_calls(before, now):
    """How a call that the arguments `before` took could fail, or mean something else, `now`."""
    by_name = {name: (position, kind, default) for position, (name, kind, default) in enumerate(now)}
    for position, (name, kind, default) in enumerate(before):
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = by_name.pop(name)
        if kind not in ("KEYWORD_ONLY", "VAR_KEYWORD") and (new_position, new_kind) != (position, kind):
            yield f"{name} has moved"
        if default is not None and new_default != default and name not in NEW_DEFAULTS:
            yield f"{name} has another default"
    for name, (_, kind, default) in by_name.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def breaks(described, value, path):
    if "arguments" in described:
        yield from (
            f"{path}: {problem}" for problem in broken_calls(described["arguments"], arguments(value))
        )
    for name, member in described.get("members", {}).items():
        if hasattr(value, name) or (inspect.isclass(value) and name in members(value)):
            yield from breaks(member, getattr(value, name, None), f"{path}.{name}")
        elif f"{path}.{name}" not in REPLACED:
            yield f"{path}.{name} is gone"


@pytest.mark.parametrize(("path", "names"), released("modules"))
def test_names_and_arguments_stay(path, names):
    assert not list(breaks({"members": names}, importlib.import_module(path), path))


@pytest.mark.parametrize(("path", "before"), released("commands"))
def test_commands_and_flags_stay(path, before):
    now = dict(commands(main))[path]
    assert now["positional"] == before["positional"]
    for flag, old in before["flags"].items():
        new = now["flags"][flag]
        assert new["nargs"] == old["nargs"], flag
        assert new["default"] == old["default"] or flag in NEW_DEFAULTS, flag
        assert new["required"] <= old["required"], flag
        assert new["multiple"] >= old["multiple"], flag
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"]), flag
    assert not [flag for flag, new in now["flags"].items() if new["required"] and flag not in before["flags"]]


def test_environments_stay_registered():
    importlib.import_module("nested_q.envs")
    wanted = {name for surface in RELEASES.values() for name in surface["environments"]}
    assert wanted
    assert wanted <= set(gymnasium.registry)


@pytest.mark.parametrize(
    ("now", "problem"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, None),
        (lambda a, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, new=0, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b has moved"),
        (lambda a, b=5, *, c=2: 0, "b has another default"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and required"),
    ],
)
def test_the_check_tells_growth_from_a_break(now, problem):
    before = arguments(lambda a, b=1, *, c=2: 0)
    assert list(broken_calls(before, arguments(now))) == [problem] * bool(problem)
