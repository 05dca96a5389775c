import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import QUICK, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.model import _checkpoint

FRAME = trial_table(80)
MEMBERS = {"line": HierarchicalLinear(), "model": nq.FactoredModel(), "trees": QUICK["forest"]}
pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning")


def stack(weights=(2, 1, 1), **settings):
    members = nq.Stack(MEMBERS, dict(zip(MEMBERS, weights, strict=True)))
    return nq.NFQI(members, **{"gamma": 0.5, "draws": 64} | settings)


@pytest.mark.parametrize("settings", [{}, {"horizon": 2}, {"scheme": "separate"}])
def test_its_draws_are_its_members_own_and_it_is_saved_whole(settings, tmp_path):
    data, states = trial(FRAME), FRAME.query("week == 0")
    model = stack(**settings).fit(data)
    draws = model.posterior(states).draws
    for place, (member, count) in enumerate(zip(MEMBERS.values(), (32, 16, 16), strict=True)):
        alone = nq.NFQI(member, gamma=0.5, draws=count, **settings).fit(data).posterior(states).draws
        assert_allclose(draws[model.approximator.owners(64) == place], alone, atol=1e-9)
    model.save(tmp_path / "stack.nq")
    assert_allclose((loaded := nq.load(tmp_path / "stack.nq")).posterior(states).draws, draws, atol=1e-6)
    assert "trees" in str(loaded)


def test_its_intervals_hold_a_disagreement_that_no_member_shows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    data = nq.Transitions.from_arrays(states=x, next_states=x, actions=0 * x.astype(int), rewards=x)
    members = {"flat": HierarchicalLinear(formula="1"), "line": HierarchicalLinear()}
    q = nq.NFQI(nq.Stack(members, {"flat": 1, "line": 3}), gamma=0).fit(data).posterior([2.0])
    assert_allclose([q.mean.item(), *np.ravel(q.interval())], [1.5, 0, 2], atol=0.1)


def test_a_fit_that_defers_resumes_from_any_member_to_the_same_draws(tmp_path, monkeypatch):
    monkeypatch.setattr("nested_q.model._gain.is_clear", lambda *_: False)
    monkeypatch.setattr(_checkpoint.Checkpoint, "write_if_due", _checkpoint.Checkpoint.write)
    whole, seen = stack(support=True).fit(trial(FRAME)), []

    def interrupt(step):
        seen.append(step.phase)
        if seen.count("model: joint") == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stack(support=True).fit(trial(FRAME), checkpoint=tmp_path / "work", callbacks=[interrupt])
    resumed = stack(support=True).fit(trial(FRAME), checkpoint=tmp_path / "work")
    assert_array_equal(resumed.posterior(FRAME).draws, whole.posterior(FRAME).draws)
    assert resumed.predict(FRAME, marks=True)["deferred"].all()


@pytest.mark.parametrize(
    ("members", "weights", "message"),
    [
        (MEMBERS, {"line": 1}, "but weights for"),
        ({"line": HierarchicalLinear()}, {"line": 0}, "weight of 'line' must be a positive"),
        ([HierarchicalLinear()], [1], "by name"),
        ({"line": "linear"}, {"line": 1}, "member 'line'"),
        (
            {"a": HierarchicalLinear(), "b": HierarchicalLinear(exchangeable=True)},
            {"a": 1, "b": 1},
            "exchangeable",
        ),
    ],
)
def test_a_bad_stack_is_refused(members, weights, message):
    with pytest.raises(ValueError, match=message):
        nq.NFQI(nq.Stack(members, weights)).fit(trial(FRAME))


def test_a_stack_can_be_a_member(tmp_path):
    members = {"inner": stack().approximator, "flat": HierarchicalLinear(formula="1")}
    model = nq.NFQI(nq.Stack(members, {"inner": 3, "flat": 1}), gamma=0.5, draws=64).fit(trial(FRAME))
    model.save(tmp_path / "stack.nq")
    draws = nq.load(tmp_path / "stack.nq").posterior(FRAME).draws
    assert_allclose(
        draws[model.approximator.owners(64) == 0], stack(draws=48).fit(trial(FRAME)).posterior(FRAME).draws
    )
