"""Single precision, spans of rows, few looks at the device, and the limit of memory."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from support import QUICK, trial, trial_table
from torch.overrides import TorchFunctionMode

import nested_q as nq
from nested_q._fqi import resources
from nested_q._fqi.loop import Loop
from nested_q.approximators import HierarchicalLinear, _blocks
from nested_q.approximators._networks import Trainer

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
    assert (
        resources.precision(HierarchicalLinear(), data, 10_000, 10, 0.01, torch.device("cpu")).itemsize
        == expected
    )


@every_class
def test_the_size_of_a_span_changes_no_mean(approximator, monkeypatch):
    whole = fit(approximator, draws=200).posterior(FRAME)
    monkeypatch.setattr(_blocks, "_CPU_SPAN", 15_000)
    pieces = fit(approximator, draws=200).posterior(FRAME)
    assert np.mean(np.abs(pieces.mean - whole.mean) / whole.sd) < 0.15


@pytest.mark.parametrize(("device", "backend"), [("cuda", "cuda"), ("cpu", "mkldnn")])
def test_double_precision_stays_where_the_user_has_allowed_tf32(device, backend):
    arguments = HierarchicalLinear(), trial(FRAME), 10_000, 10, 0.01, torch.device(device)
    assert resources.precision(*arguments) == torch.float32
    matmul = getattr(torch.backends, backend).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert resources.precision(*arguments) == torch.float64
    finally:
        matmul.fp32_precision = before


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = {"item", "tolist", "cpu", "numpy", "nonzero", "as_tensor", "__bool__", "__float__", "__int__"}
        is_there = function.__name__ == "as_tensor" and isinstance(args[0], torch.Tensor)
        self.count += function.__name__ in waits and not is_there
        return function(*args, **(kwargs or {}))


@every_class
def test_an_iteration_reads_the_device_once(approximator, monkeypatch):
    advance, reads = Loop.advance, []

    def counted(loop):
        with Reads() as mode:
            step = advance(loop)
        reads.extend([mode.count] * (not step.tuned))
        return step

    monkeypatch.setattr(Loop, "advance", counted)
    fit(approximator)
    assert set(reads) == {1}


@pytest.mark.parametrize("q_range", [None, (-12, 12)])
def test_an_adam_step_never_reads_the_device(q_range, monkeypatch):
    train, reads = Trainer.train, {}

    def counted(trainer, targets, steps, *settings):
        with Reads() as mode:
            train(trainer, targets, steps, *settings)
        reads[steps] = mode.count

    monkeypatch.setattr(Trainer, "train", counted)
    for steps in (2, 9):
        nq.NFQI(clone(QUICK["neural"]).set_params(steps=steps), draws=4, q_range=q_range).fit(
            trial(FRAME), callbacks=[lambda _: True]
        )
    assert reads[2] == reads[9]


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
