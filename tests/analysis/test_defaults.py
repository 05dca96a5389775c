"""What an analysis does with its candidates' settings, and without a clear gain."""

import warnings

import numpy as np
import pandas as pd
import pytest

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.model import _gain as gain

ROLES = {"episode": "id", "time": "t", "action": "a", "reward": "r", "terminal": "done"}


@pytest.fixture(scope="module")
def noise():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(200) // 2, "t": np.arange(200) % 2, "x": rng.normal(size=200)})
    table = table.assign(a=rng.choice(["treat", "wait"], 200), r=rng.normal(size=200), done=table.t == 1)
    return nq.Transitions.from_frame(table, state="x", **ROLES)


def test_a_candidate_keeps_its_settings_and_no_gain_means_no_change(noise, tmp_path):
    mine = nq.NFQI(HierarchicalLinear(), gamma=0.8, horizon=2, seed=7, rule_depth=1, draws=8)
    result = nq.analyze(noise, candidates={"mine": mine}, folds=2)
    assert (result.model.gamma, result.model.horizon, result.model.seed) == (0.8, 2, 7)
    assert (result.rule.rule_depth, result.verdict.attrs["gamma"]) == (1, 0.8)
    result.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "no change from usual care" in str(result)
    assert "We recommend no change from usual care" in page
    assert "The rule is not recommended" in page


@pytest.mark.parametrize(
    ("own", "other", "given"),
    [
        ({"gamma": 0.9}, {}, {"gamma": 1}),
        ({"horizon": 2}, {"horizon": 1}, {}),
        ({"draws": 8}, {}, {"draws": 16}),
    ],
)
def test_a_clash_of_settings_is_refused(noise, own, other, given):
    candidates = {name: nq.NFQI(HierarchicalLinear(), **one) for name, one in (("a", own), ("b", other))}
    with pytest.raises(ValueError, match=f"has {next(iter(own))}=.*Give it in one place"):
        nq.analyze(noise, candidates=candidates, **given)


def test_no_seed_draws_one(noise, tmp_path):
    settings = {"candidates": {"linear": HierarchicalLinear()}, "seed": None, "draws": 8, "folds": 2}
    with pytest.raises(ValueError, match="Give seed a number"):
        nq.analyze(noise, checkpoint=tmp_path / "work", **settings)
    with warnings.catch_warnings(action="ignore"):  # Which ones depends on the seed.
        assert isinstance(nq.analyze(noise, **settings).model.seed, int)


def when_to_start(start, hazards, n=400, visits=12):
    rng, rows = np.random.default_rng(0), []
    for patient in range(n):
        on = 0
        for t in range(visits):
            a = on or int(rng.random() < start)
            dies = rng.random() < hazards[a]
            offered = "1" if on else "0;1"
            rows.append((patient, t, on, a, offered, -1.0 * dies, dies or t == visits - 1))
            if dies:
                break
            on = a
    return pd.DataFrame(rows, columns=["id", "t", "on", "a", "offered", "r", "done"])


@pytest.mark.parametrize(("start", "n"), [(0.05, 400), (0.008, 1500)])
def test_deferring_never_means_never_to_start_a_treatment_that_helps(start, n, monkeypatch):
    monkeypatch.setattr(gain, "is_clear", lambda *_: False)
    table = when_to_start(start, (0.04, 0.005), n)
    data = nq.Transitions.from_frame(table, state="on", available="offered", **ROLES)
    with pytest.warns(nq.SupportWarning, match="no change is recommended"):
        model = nq.NFQI(nq.FactoredModel(), support=True, draws=8).fit(data)
    marks = model.predict(table[(table.on == 0) & (table.t < 6)], marks=True)
    assert marks["deferred"].all()
    assert marks["action"].mean() > 0.8
    # Q must be that of these labels, and not of the narrower policy that was tried before them.
    first = table[table.t == 0]
    free = nq.NFQI(nq.FactoredModel(), support=False, draws=8).fit(data)
    assert model.posterior(first).mean[0, 0] == pytest.approx(free.posterior(first).mean[0, 0], abs=0.03)


def test_deferring_keeps_to_the_commonest_action_where_that_is_no_worse(monkeypatch):
    counted = []
    monkeypatch.setattr(gain, "is_clear", lambda _, subjects: counted.append(subjects))
    table = when_to_start(0.05, (0.005, 0.04))
    data = nq.Transitions.from_frame(table, state="on", available="offered", **ROLES)
    model = nq.NFQI(nq.FactoredModel(), support=True, draws=8, perturbation="row").fit(data)
    assert not model.predict(table[table.on == 0]).any()
    assert counted == [400]
