"""Every class and source of rows runs on a device other than the CPU, and keeps its tensors apart."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.priors import LogNormalPrior
from second_device import second_device
from support import QUICK, trial, trial_table

import nested_q as nq
from nested_q.approximators import BayesianNeural, GaussianProcess
from nested_q.model._estimator import fitted

# Four iterations show every operation, and do not converge.
pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning")

LINEAR = QUICK["linear"]
CLASSES = QUICK | {"neural": BayesianNeural((4,), (3,), bodies=2, steps=3)}
KERNEL = RBFKernel(ard_num_dims=4, lengthscale_prior=LogNormalPrior(torch.zeros(4), torch.ones(4)))
WAYS = {
    **{name: {"approximator": one} for name, one in CLASSES.items()},
    "vector prior": {"approximator": GaussianProcess(KERNEL, inducing_points=16)},
    "stages": {"approximator": LINEAR, "horizon": 2, "share_stages": True},
    "stack": {"approximator": nq.Stack({"a": LINEAR, "b": QUICK["forest"]}, {"a": 0.5, "b": 0.5})},
    "factored": {"approximator": nq.FactoredModel(), "support": True, "rule_depth": 2},
    "dynamics": {"approximator": LINEAR, "dynamics": LINEAR},
}


def test_it_refuses_what_cuda_would():
    with second_device() as device:
        away = torch.arange(3.0, device=device)
        assert (away * 2).cpu().tolist() == [0, 2, 4]
        with pytest.raises(RuntimeError, match="mixes devices"):
            away + torch.ones(3)
        with pytest.raises(RuntimeError, match="mixes devices"):
            torch.ones(3)[away.long()]
        with pytest.raises((TypeError, RuntimeError)):
            away.numpy()


def agrees(settings, frame):
    model = nq.NFQI(**settings, gamma=0.5, draws=8, max_iter=4, device="cpu")
    expected = model.fit(trial(frame)).posterior(frame.query("week < 2"))
    with second_device() as device:
        found = model.set_params(device=device).fit(trial(frame)).posterior(frame.query("week < 2"))
    assert fitted(model).q.device.type == device
    assert np.abs(found.mean - expected.mean).mean() < 0.1 * expected.sd.mean()


@pytest.mark.parametrize("settings", WAYS.values(), ids=WAYS)
def test_a_fit_gives_what_the_cpu_does(settings):
    agrees(settings, trial_table(40))


@pytest.mark.parametrize("approximator", CLASSES.values(), ids=CLASSES)
def test_so_does_a_fit_on_the_logit_scale(approximator):
    frame = trial_table(80).query("week == 0")
    agrees(
        {"approximator": approximator},
        frame.assign(outcome=frame.outcome > frame.outcome.median(), left=True),
    )


def test_assess_fits_its_models_on_the_device():
    with second_device() as device:
        model = nq.NFQI(LINEAR, gamma=0, draws=8, device="cpu")
        found = nq.ope.assess(trial(), model, repeats=1, device=device)
    assert {fitted(one).q.device.type for one in (found.model, *found.models)} == {device}
