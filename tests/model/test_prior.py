"""What a model shows of its priors."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from sklearn.base import clone
from support import QUICK, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear


def fixed(value):
    return dist.LogNormal(np.log(value), 1e-3)


def test_the_prior_predictive_has_the_stated_priors_spread():
    """Three actions have two contrasts, so an action's variance is 2/3 of the scale's square."""
    data, priors = trial(state="level"), {"group_scale": fixed(0.5), "shared_scale": fixed(2.0)}
    model, state = nq.NFQI(HierarchicalLinear(priors=priors), draws=600), torch.get_rng_state()
    mean = data.states.mean()
    typical, renal = (model.prior_predictive(data, [mean], group) for group in ("typical", "renal"))
    assert typical.contrast("high", "none").sd == pytest.approx(2 * 2**0.5, rel=0.1)
    assert (renal.draws - typical.draws).std(0) == pytest.approx(0.5 * (1 + 2 / 3) ** 0.5, rel=0.1)
    assert "prior" in renal.interval().description
    assert torch.equal(torch.get_rng_state(), state)
    assert not hasattr(model, "history_")


@pytest.mark.parametrize("name", ["linear", "gp", "neural"])
@pytest.mark.parametrize("settings", [{}, {"scheme": "two-stage"}, {"q_range": (-9, 9)}], ids=str)
def test_the_prior_predictive_ignores_which_action_paid(name, settings):
    frame, model = trial_table(), nq.NFQI(QUICK[name], draws=16, **settings)
    shuffled = frame.assign(dose=np.random.default_rng(0).permutation(frame["dose"]))
    first, second = (model.prior_predictive(trial(own)) for own in (frame, shuffled))
    assert first.draws.shape == (16, 40, 3)
    assert first.sd.min() > 1
    assert np.abs(first.mean - second.mean).mean() < first.sd.mean()
    if name == "linear":
        np.testing.assert_allclose(first.draws, second.draws, atol=1e-8)


def test_a_forest_has_no_prior_and_no_coefficients():
    model = nq.NFQI(QUICK["forest"], gamma=0, draws=8)
    with pytest.raises(ValueError, match="RandomForest has no prior"):
        model.prior_predictive(trial())
    with pytest.raises(ValueError, match="RandomForest has no coefficients"):
        model.fit(trial()).coefficients()


def test_printing_shows_the_terms_the_priors_and_the_factors():
    approximator = HierarchicalLinear(
        formula="level * site", by_group="1", priors={"noise": dist.Gamma(2, 0.5)}
    )
    model = nq.NFQI(approximator, gamma=0, draws=8)
    lines = [" ".join(line.split()) for line in str(model.fit(trial())).splitlines()]
    expected = {"shared 1 + level + site + level:site", "by group 1", "noise Gamma(2, 0.5)"}
    assert expected | {"shared_scale HalfNormal(3 u)", "kidney 2 levels, background typical"} <= set(lines)
    assert "Priors" in str(clone(model))
    assert "misspelt" in str(nq.NFQI(HierarchicalLinear(priors={"misspelt": 1})))
