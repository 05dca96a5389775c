"""Several group columns, and columns without a background."""

import numpy as np
import pandas as pd
import pytest
from factor_examples import clinics, crossed

import nested_q as nq

LOGGED = (("typical", "A"), ("typical", "B"), ("typical", "C"), ("renal", "A"), ("renal", "B"))


@pytest.mark.parametrize("background", ["typical", " Typical", {"kidney": "typical"}, ["typical", None]])
def test_groups_are_the_logged_combinations(background):
    frame = clinics().sample(frac=1, random_state=0)
    data = crossed(frame, background=background)
    assert data.group_labels == LOGGED
    rows = frame.loc[data.index]
    assert [LOGGED[group] for group in data.groups] == list(zip(rows.kidney, rows.site, strict=True))
    expected = frame.groupby(["kidney", "site"]).size()
    assert data.summary()["rows_used"].sort_index().equals(expected)


def test_each_background_comes_first():
    assert crossed(background={"site": "B", "kidney": "renal"}).group_labels[0] == ("renal", "B")
    assert crossed(group="site", background=None).group_labels == ("A", "B", "C")
    assert crossed(group=["site"], background="C").group_labels == ("C", "A", "B")


@pytest.mark.parametrize("form", [lambda f: f, pd.DataFrame.to_numpy, lambda f: list(map(tuple, f.values))])
def test_arrays_take_several_columns(form):
    frame = clinics()
    arrays = {"states": frame.level, "actions": frame.dose, "rewards": frame.outcome}
    groups = form(frame[["kidney", "site"]])
    data = nq.Transitions.from_arrays(**arrays, next_states=frame.level, groups=groups, background="typical")
    assert data.group_labels == LOGGED
    assert np.array_equal(data.groups, crossed().groups)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"background": "D"}, "'kidney', 'site' has the background label 'D'"),
        ({"background": {"site": "typical"}}, "'site' has the background label 'typical'.*'A', 'B', 'C'"),
        ({"background": {"kidny": "typical"}}, "background names 'kidny'.*'kidney', 'site'"),
        ({"background": ["typical"]}, "one for each"),
        ({"group": ["site", "site"]}, "each once"),
        ({"group": ["kidney", "week"]}, "'week', row 1.*changes"),
        ({"missing": {"site": ["B"]}}, "'site', row 3.*missing"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(nq.DataError, match=message):
        crossed(**changes)


def test_only_a_background_is_expected_to_overlap():
    frame = clinics()
    crossed(frame.assign(level=frame.level + 10 * (frame.site == "B")))
    with pytest.warns(nq.DataWarning, match="in group 'kidney=renal'.*in 'kidney=typical'"):
        crossed(frame.assign(level=frame.level + 10 * (frame.kidney == "renal")))
