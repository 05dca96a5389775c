"""Checks that any approximator must pass, the package's own and yours."""

from __future__ import annotations

import io
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps

import numpy as np
import pyro
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import clone
from torch import Tensor

from ._logistic import on_scale
from ._resampling import tune_and_refit
from .base import Approximator, Design, bind_any_rows

Array = NDArray[np.float64]
Check = Callable[[Approximator, str], None]

_DRAWS = 21
"""Odd, so that it does not divide evenly into blocks."""
_REFITS = 25
_NOISE = 0.3
_QUERIES = np.random.default_rng(0).uniform(-1, 1, (30, 2))
_checks: list[Check] = []


def conformance_checks(*, strict: bool = False) -> list[Check]:
    """Functions `check(approximator, device)`, each of which raises AssertionError on failure.

    Args:
        strict: Whether the checks of clustered rows, rare events, bounded outcomes and float32 raise too.
            Otherwise they warn, since a class can fail them and still work in the loop.
    """
    advisory = (
        () if strict else (check_clustered_rows, check_rare_events, check_bounded_outcomes, check_float32)
    )
    return [_warning(check) if check in advisory else check for check in _checks]


def _warning(check: Check) -> Check:
    @wraps(check)
    def warn(approximator: Approximator, device: str) -> None:
        try:
            check(approximator, device)
        except AssertionError as failure:
            warnings.warn(f"{type(approximator).__name__} fails {check.__name__}. {failure}", stacklevel=2)

    return warn


def _check(function: Check) -> Check:
    _checks.append(function)
    return function


def _truth(inputs: Array, component: int) -> Array:
    """(state, action). Linear, so that every class can express it; the second input is noise."""
    x = inputs[:, :1]
    return np.hstack([1 + x, 2 - x] if component == 0 else [-1 + 0.5 * x, 1 + 0.5 * x])


@dataclass(frozen=True)
class _Sample:
    design: Design
    targets: Tensor


def _sample(
    device: str, sizes: tuple[int, ...] = (100, 40), effect: float = 1.0, shared: bool = True
) -> _Sample:
    """`sizes` are each group's rows per action."""
    rng = np.random.default_rng(1)
    counts = np.repeat(sizes, 2).reshape(-1, 2)
    groups, actions = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 2)
    rows = np.arange(len(groups))
    inputs = rng.uniform(-1.7, 1.7, (len(rows), 2))
    means = shared * _truth(inputs, 0) + effect * (groups > 0)[:, None] * _truth(inputs, 1)
    design = Design(
        inputs=torch.tensor(inputs, device=device),
        actions=torch.tensor(actions, device=device),
        counts=counts,
        weights=torch.tensor(np.ones(len(rows)), device=device),
        clusters=rows,
        noise=torch.tensor(rng.standard_normal((_DRAWS, len(rows))), device=device),
        twicing=torch.tensor(rng.uniform(0, 2, _DRAWS), device=device),
        shared=shared,
    )
    return _Sample(design, design.tensor(rng.normal(means[rows, actions], _NOISE)))


def _settle(approximator: Approximator, targets: Tensor) -> None:
    with torch.no_grad():
        for _ in range(_REFITS):
            approximator.refit(targets.expand(_DRAWS, -1).clone())


def _fit(approximator: Approximator, sample: _Sample, seed: int = 0) -> Approximator:
    with torch.no_grad():
        approximator.prepare(sample.design, np.random.default_rng(seed))
        tune_and_refit(approximator, sample.targets.expand(_DRAWS, -1), approximator.tunings, _REFITS)
    return approximator


@torch.no_grad()
def _predict(approximator: Approximator, device: str, component: int, inputs: Array = _QUERIES) -> Array:
    return approximator.predict(torch.tensor(inputs, device=device), component).cpu().numpy()


def _error(draws: Array, truth: Array | float) -> float:
    return float(np.sqrt(np.mean((draws.mean(0) - truth) ** 2)))


def _require(holds: bool | np.bool_, message: str) -> None:
    if not holds:
        raise AssertionError(message)


@_check
def check_shapes(approximator: Approximator, device: str) -> None:
    """Predictions are finite (draw, state, action) on the device, alike in any batch or through `bind`."""
    fitted = _fit(clone(approximator), sample := _sample(device, (30, 12, 12)))
    with torch.no_grad():
        quick, plain = fitted.bind_rows(sample.design)(), bind_any_rows(fitted, sample.design)()
    assert_allclose(quick.cpu(), plain.cpu(), atol=1e-4, err_msg="bind_rows differs from the predictions.")
    inputs = torch.tensor(_QUERIES, device=device)
    for component in range(3):
        with torch.no_grad():
            whole, bound = fitted.predict(inputs, component), fitted.bind(inputs, component)()
        assert_equal(
            (whole.shape, whole.dtype, whole.device), ((_DRAWS, len(inputs), 2), inputs.dtype, inputs.device)
        )
        _require(bool(whole.isfinite().all()), "Predictions are not finite.")
        assert_allclose(bound.cpu(), whole.cpu(), atol=1e-6)
        assert_allclose(_predict(fitted, device, component, _QUERIES[3:4]), whole[:, 3:4].cpu(), atol=1e-6)


@_check
def check_clone_and_seed(approximator: Approximator, device: str) -> None:
    """Settings survive a fit; the seed alone decides the draws; global random state is left alone."""

    def global_state() -> object:
        numpy_state = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpy_state, torch.get_rng_state().numpy(), list(pyro.get_param_store())

    sample, before = _sample(device, (30, 12)), global_state()
    first = _fit(clone(approximator), sample)
    assert_equal(global_state(), before, err_msg="The fit changed global state.")
    assert_equal(repr(first), repr(approximator), err_msg="The fit changed a setting.")
    same, other = _fit(clone(first), sample), _fit(clone(first), sample, seed=1)
    assert_array_equal(_predict(same, device, 1), _predict(first, device, 1))
    _require(
        not np.array_equal(_predict(other, device, 1), _predict(first, device, 1)), "The seed has no effect."
    )


@_check
def check_fits_are_independent(approximator: Approximator, device: str) -> None:
    """Fit A, then B, then predict A; and an object that is prepared again forgets its last fit."""
    sample_a, sample_b = _sample(device, (30, 12)), _sample(device, (20, 9, 9), effect=-2)
    a = _fit(clone(approximator), sample_a)
    before = _predict(a, device, 1)
    b = _fit(clone(approximator), sample_b)
    assert_array_equal(_predict(a, device, 1), before)
    assert_array_equal(_predict(_fit(b, sample_a), device, 1), before)


@_check
def check_refit(approximator: Approximator, device: str) -> None:
    """Each draw follows its own targets, and its randomness is held between refits."""
    sample = _sample(device)
    fitted = _fit(clone(approximator), sample)
    before = _predict(fitted, device, 0)
    _settle(fitted, sample.targets)
    assert_allclose(
        _predict(fitted, device, 0), before, atol=0.02, err_msg="The same targets gave other draws."
    )
    shifts = np.random.default_rng(0).uniform(-2, 2, _DRAWS)
    _settle(fitted, sample.targets + sample.design.tensor(shifts)[:, None])
    assert_allclose((_predict(fitted, device, 0) - before).mean((1, 2)), shifts, atol=0.1)


@_check
def check_resume_and_quick_mean(approximator: Approximator, device: str) -> None:
    """After `resume` the fit follows the new rows, and `quick_mean` agrees with the draws."""
    fitted, sample = _fit(clone(approximator), _sample(device, (30, 12))), _sample(device, effect=-1)
    with torch.no_grad():
        fitted.resume(sample.design, np.random.default_rng(0))
        fitted.tune(sample.targets, final=True)
        _settle(fitted, sample.targets)
        quick = fitted.quick_mean(1)(sample.design.tensor(_QUERIES)).cpu().numpy()
    draws = _predict(fitted, device, 1)
    error = _error(draws, -_truth(_QUERIES, 1))
    _require(error < 0.25, f"g_f is off by {error:.3f} on the new rows.")
    assert_allclose(quick, draws.mean(0), atol=0.3 * draws.std(0).mean())


@_check
def check_save_and_load(approximator: Approximator, device: str) -> None:
    """The state is plain arrays, from which a new object predicts the same on the CPU."""
    fitted, buffer = _fit(clone(approximator), _sample(device, (30, 12))), io.BytesIO()
    np.savez(
        buffer,
        allow_pickle=False,
        **{name: value.cpu().numpy() for name, value in fitted.get_state().items()},
    )
    loaded = clone(approximator)
    loaded.set_state(
        {name: torch.tensor(value) for name, value in np.load(io.BytesIO(buffer.getvalue())).items()}
    )
    assert_equal(set(loaded.get_state()), set(fitted.get_state()))
    for component in (0, 1):
        assert_allclose(_predict(loaded, "cpu", component), _predict(fitted, device, component), atol=1e-5)


@_check
def check_recovery(approximator: Approximator, device: str) -> None:
    """A known g_s and g_f are found, and the draws spread about as far as the fit errs."""
    fitted = _fit(clone(approximator), _sample(device, (200, 80)))
    for component in (0, 1):
        draws = _predict(fitted, device, component)
        error, spread = _error(draws, _truth(_QUERIES, component)), draws.std(0).mean()
        _require(error < 0.15, f"Component {component} is off by {error:.3f}.")
        _require(
            error / 4 < spread < 0.3,
            f"Component {component} errs by {error:.3f} but spreads by {spread:.3f}.",
        )


@_check
def check_identical_groups(approximator: Approximator, device: str) -> None:
    """g_f stays near zero where the groups do not differ."""
    error = _error(_predict(_fit(clone(approximator), _sample(device, effect=0)), device, 1), 0.0)
    _require(error < _NOISE / 3, f"g_f is {error:.3f} from zero.")


@_check
def check_frozen_shared(approximator: Approximator, device: str) -> None:
    """With `shared=False` and no background rows, g_f alone explains the targets."""
    fitted = _fit(clone(approximator), _sample(device, (0, 100), shared=False))
    error = _error(_predict(fitted, device, 1), _truth(_QUERIES, 1))
    _require(error < 0.15, f"g_f is off by {error:.3f}.")


@_check
def check_weights(approximator: Approximator, device: str) -> None:
    """Rows of negligible weight do not move the fit."""
    sample = _sample(device, (200,))
    spoiled = sample.design.tensor(np.arange(len(sample.targets)) % 4 == 0)
    weighted = _Sample(replace(sample.design, weights=1 - (1 - 1e-6) * spoiled), sample.targets + 3 * spoiled)
    error = _error(_predict(_fit(clone(approximator), weighted), device, 0), _truth(_QUERIES, 0))
    _require(error < 0.15, f"g_s is off by {error:.3f}.")


@_check
def check_clustered_rows(approximator: Approximator, device: str) -> None:
    """Rows that share their cluster's noise do not count as independent."""
    sample, n_clusters = _sample(device, (160,)), 16
    clusters = np.arange(len(sample.targets)) % n_clusters
    design = replace(sample.design, clusters=clusters, noise=sample.design.noise[:, :n_clusters])
    effects = np.random.default_rng(0).normal(0, 0.5, n_clusters)
    fitted = _fit(clone(approximator), _Sample(design, sample.targets + design.tensor(effects[clusters])))
    spread, error = _predict(fitted, device, 0).mean((1, 2)).std(), effects.std() / np.sqrt(n_clusters)
    _require(
        spread > error / 2,
        f"The level of g_s spreads by {spread:.3f}, and its clusters leave it uncertain by {error:.3f}. "
        "Perturb each cluster as a whole, as design.perturbation() does.",
    )


@_check
def check_float32(approximator: Approximator, device: str) -> None:
    """A class that sets `takes_float32` gives much the same draws in it, for targets far from zero too."""
    if not approximator.takes_float32:
        return
    sample = _sample(device, (30, 12))
    targets = (sample.targets + 300).float()

    @torch.no_grad()
    def draws(precision: torch.dtype) -> Array:
        fitted = clone(approximator)
        fitted.prepare(replace(sample.design, precision=precision), np.random.default_rng(0))
        fitted.tune(targets.double(), final=True)
        _settle(fitted, targets.to(precision))
        inputs = sample.design.tensor(_QUERIES).to(precision)
        return (fitted.bind(inputs, 0)() + fitted.bind(inputs, 1)()).double().cpu().numpy()

    double = draws(torch.float64)
    try:
        single = draws(torch.float32)
    except RuntimeError as error:
        raise AssertionError(f"It sets takes_float32, and fails in float32: {error}") from error
    distance = np.sqrt(np.mean((single - double) ** 2)) / double.std(0).mean()
    _require(distance < 0.3, f"Float32 moves the draws by {distance:.2g} of their standard deviation.")


@_check
def check_rare_events(approximator: Approximator, device: str) -> None:
    """A small group that happens to have no event is not sure that it is spared the background's risk."""
    design, risk = _sample(device, (200, 20)).design, 0.05
    rows = np.arange(len(design.inputs))
    events = (rows % round(1 / risk) == 0) & (rows < design.group_rows(1).start)
    fitted = _fit(clone(approximator), _Sample(design, design.tensor(events)))
    draws = (_predict(fitted, device, 0) + _predict(fitted, device, 1)).mean((1, 2))
    _require(
        abs(draws.mean() - risk) < 3 * draws.std(),
        f"After 40 rows with no event, a risk of {risk} is ruled out: the draws give {draws.mean():.3f} ± "
        f"{draws.std():.3f}. A group's own residuals can all be zero, so pool the noise over the groups.",
    )


@_check
def check_bounded_outcomes(approximator: Approximator, device: str) -> None:
    """Yes-or-no outcomes are fitted on the logit scale, by reweighted refits. Known risks are then found."""
    design = _sample(device, (600, 300)).design

    def risks(inputs: Array, group: NDArray[np.bool_] | bool) -> Array:
        return expit(2 * (_truth(inputs, 0) + group * _truth(inputs, 1)) - 3)

    rows = np.arange(len(design.inputs))
    truth = risks(design.inputs.cpu().numpy(), rows[:, None] >= design.group_rows(1).start)
    events = np.random.default_rng(0).random(len(rows)) < truth[rows, design.actions.cpu().numpy()]
    fitted = _fit(on_scale(approximator, (0, 1)), _Sample(design, design.tensor(events)))
    for group in (0, 1):
        total = sum(_predict(fitted, device, component) for component in range(1 + group))
        draws = fitted.response(design.tensor(total)).cpu().numpy()
        error, spread = _error(draws, risks(_QUERIES, bool(group))), draws.std(0).mean()
        _require(
            error < 0.07, f"The risks of group {group} are off by {error:.3f}. Are the rows' weights used?"
        )
        _require(error / 4 < spread < 0.12, f"They err by {error:.3f} but spread by {spread:.3f}.")
