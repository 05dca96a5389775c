from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from support import examples, trial, trial_table

import nested_q as nq
from nested_q.approximators import (
    BayesianNeural,
    GaussianProcess,
    HierarchicalLinear,
    RandomForest,
    conformance_checks,
)

documented = {}
exec(examples("docs/writing-an-approximator.md").split("# Check it")[0], documented)
Ridge = documented["Ridge"]

CLASSES = [
    HierarchicalLinear(),
    GaussianProcess(),
    RandomForest(),
    BayesianNeural(bodies=2, steps=60),
    Ridge(),
]
CHECKS = {check.__name__: check for check in conformance_checks(strict=True)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize("approximator", CLASSES, ids=lambda approximator: type(approximator).__name__)
def test_conformance(approximator, check, device):
    check(approximator, device)


class RedrawsItsNoise(Ridge):
    def refit(self, targets):
        super().refit(targets + self.design.tensor(np.random.default_rng().normal(0, 0.3, targets.shape)))


class IgnoresGroups(Ridge):
    def predict(self, inputs, component):
        return super().predict(inputs, component) * (component == 0)


class UsesGlobalRandomness(Ridge):
    def prepare(self, design, rng):
        np.random.random()  # noqa: NPY002
        super().prepare(design, rng)


class IgnoresClusters(Ridge):
    def prepare(self, design, rng):
        rows = np.arange(len(design.inputs))
        noise = design.tensor(rng.standard_normal((design.n_draws, len(rows))))
        super().prepare(replace(design, clusters=rows, noise=noise), rng)


class TrustsEachGroupsResiduals(Ridge):
    def prepare(self, design, rng):
        super().prepare(design, rng)
        self.borrowed = 0


class ClaimsFloat32(Ridge):
    takes_float32 = True


class RoundsInFloat32(ClaimsFloat32):
    def refit(self, targets):
        super().refit(targets.bfloat16().double() if targets.dtype == torch.float32 else targets)

    def predict(self, inputs, component):
        return super().predict(inputs.double(), component)


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        (RedrawsItsNoise, "check_refit"),
        (IgnoresGroups, "check_recovery"),
        (UsesGlobalRandomness, "check_clone_and_seed"),
        (IgnoresClusters, "check_clustered_rows"),
        (TrustsEachGroupsResiduals, "check_rare_events"),
        (ClaimsFloat32, "check_float32"),
        (RoundsInFloat32, "check_float32"),
    ],
)
def test_the_suite_catches_faults(broken, check):
    with pytest.raises(AssertionError):
        CHECKS[check](broken(), "cpu")


def test_a_class_that_only_misjudges_rare_events_is_warned_unless_the_suite_is_strict():
    (check,) = (check for check in conformance_checks() if check.__name__ == "check_rare_events")
    with pytest.warns(UserWarning, match="pool the noise"):
        check(TrustsEachGroupsResiduals(), "cpu")


def test_a_users_class_fits_saves_and_loads(tmp_path):
    model = nq.NFQI(Ridge(), gamma=0.5).fit(trial())
    model.save(tmp_path / "m.nq")
    loaded = nq.load(tmp_path / "m.nq", classes=[Ridge])
    assert_array_equal(loaded.posterior(trial_table()).draws, model.posterior(trial_table()).draws)
