"""Single precision, spans of rows, few looks at the device, and the limit of memory."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import QUICK, trial, trial_table
from torch.overrides import TorchFunctionMode

import nested_q as nq
from nested_q._fqi import resources
from nested_q._fqi.loop import Loop
from nested_q.approximators import HierarchicalLinear, _blocks

every_class = pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
FRAME = trial_table(120)


def fit(approximator, frame=FRAME, **settings):
    return nq.NFQI(approximator, **{"gamma": 0.7, "draws": 24, "device": "cpu"} | settings).fit(trial(frame))


@every_class
@pytest.mark.parametrize("settings", [{}, {"q_range": (-12, 12)}, {"scheme": "two-stage"}], ids=str)
def test_single_precision_agrees_with_double(approximator, settings, monkeypatch):
    double = fit(approximator, **settings).posterior(FRAME)
    monkeypatch.setattr(resources, "_FEWEST_FOR_SINGLE", 0)
    single = fit(approximator, **settings).posterior(FRAME)
    assert not np.array_equal(single.draws, double.draws) or approximator is QUICK["forest"]
    # A rounding can flip a tree's split, which then acts as another seed would.
    allowed = 0.3 if approximator is QUICK["forest"] else 0.02
    assert np.mean(np.abs(single.mean - double.mean) / double.sd) < allowed
    assert single.sd.mean() == pytest.approx(double.sd.mean(), rel=allowed / 2)


@pytest.mark.parametrize(("shift", "scale", "expected"), [(0, 1, 4), (1e5, 1, 8), (0, 1e-20, 8), (0, 0, 8)])
def test_double_precision_stays_where_rounding_would_matter(shift, scale, expected):
    data = trial(FRAME.assign(outcome=shift + scale * FRAME["outcome"]))
    assert resources.precision(HierarchicalLinear(), data, 10_000, 10, 0.01).itemsize == expected


@every_class
def test_the_size_of_a_span_changes_no_mean(approximator, monkeypatch):
    whole = fit(approximator, draws=200).posterior(FRAME)
    monkeypatch.setattr(_blocks, "_CPU_SPAN", 15_000)
    pieces = fit(approximator, draws=200).posterior(FRAME)
    assert np.mean(np.abs(pieces.mean - whole.mean) / whole.sd) < 0.15


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = {"item", "tolist", "cpu", "numpy", "nonzero", "as_tensor", "__bool__", "__float__", "__int__"}
        self.count += function.__name__ in waits
        return function(*args, **(kwargs or {}))


@every_class
def test_five_iterations_read_the_device_once(approximator, monkeypatch):
    every_time, advance, reads = fit(approximator), Loop.advance, []

    def counted(loop, iterations):
        with Reads() as mode:
            steps = advance(loop, iterations)
        reads.extend([(len(steps), mode.count)] * (not any(step.tuned for step in steps)))
        return steps

    monkeypatch.setattr(Loop, "advance", counted)
    monkeypatch.setattr("nested_q.model._estimator.stride", lambda device: 5)
    seldom = fit(approximator)
    assert set(reads) == {(5, 1)}
    assert seldom.history_["iteration"].tolist() == list(range(1, len(seldom.history_) + 1))
    assert_allclose(seldom.posterior(FRAME).mean, every_time.posterior(FRAME).mean, atol=0.02)


@every_class
def test_a_fit_that_cannot_fit_in_memory_is_refused_with_its_setting(approximator):
    with pytest.raises(MemoryError, match=r"needs at least .* GB.*Lower draws"):
        fit(approximator, draws=10**10)


def test_a_posterior_that_cannot_fit_is_refused_but_predict_goes_in_chunks(monkeypatch):
    model, many = fit(HierarchicalLinear(), draws=500), FRAME.sample(20_000, replace=True, random_state=0)
    monkeypatch.setattr(resources, "_available", lambda device: 1.5e8)
    with pytest.raises(MemoryError, match="fewer states"):
        model.posterior(many)
    assert (model.predict(many) == model.predict(FRAME)[many.index]).all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_is_a_clear_error():
    with pytest.raises(ValueError, match="no such GPU"):
        fit(HierarchicalLinear(), device="cuda")
