"""Any scikit-learn regressor, nested by backfitting."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.stats
import torch
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import EfficiencyWarning
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from ._blocks import taken
from ._cell_noise import CellNoise, by_row
from .base import Approximator, Design, Size

Array = NDArray[np.float64]
Codes = NDArray[np.int64]
Fits = dict[int, Any]
"""One draw's fitted regressors for one action, by component. A component without one is 0."""


def as_approximator(given: object, name: str = "approximator") -> Approximator:
    """What the user gave for the setting `name`, as the loop needs it."""
    if isinstance(given, Approximator):
        return given
    is_estimator = hasattr(given, "__sklearn_tags__") and not isinstance(given, type)
    if is_estimator and is_regressor(given):
        return Backfitting(given)
    reason = " That is a classifier, and Q is a number." if is_estimator and is_classifier(given) else ""
    raise ValueError(
        f"{name} must be an instance such as GaussianProcess(), or a scikit-learn regressor such as Ridge(), "
        f"not {given!r}.{reason}"
    )


class Backfitting(Approximator):
    """A copy of the regressor for each draw, component and action.

    A draw is a Poisson bootstrap of the clusters. Its intervals show how the regressor varies from sample
    to sample, and not its bias.

    References:
        Buja, Hastie and Tibshirani (1989), Linear smoothers and additive models, Annals of Statistics 17(2).
        Hanley and MacGibbon (2006), Creating non-parametric bootstrap samples using Poisson frequencies,
        Computer Methods and Programs in Biomedicine 83(1).
    """

    method = "bootstrap of a backfitted regressor"
    default_draws = 20
    tunings = 2

    def __init__(self, regressor: Any) -> None:
        self.regressor = regressor

    def memory(self, size: Size) -> float:
        return 8 * 3 * size.rows * size.draws

    def prepare(self, design: Design, rng: np.random.Generator) -> None:
        warnings.warn(
            f"{type(self.regressor).__name__} is fitted anew for each of {design.n_draws} draws, for each "
            "group and action, at every iteration, which is far slower than the package's own classes. To "
            "save time, lower draws or max_iter, or fit inside joblib.parallel_config(n_jobs=-1). A "
            "regressor that jumps as its targets change, as trees do, may never meet tol.",
            EfficiencyWarning,
            stacklevel=2,
        )
        self.resume(design, rng)

    def resume(self, design: Design, rng: np.random.Generator) -> None:
        self._design, self._seeds = design, rng.integers(2**31, size=design.n_draws).tolist()
        quantiles = scipy.stats.norm.cdf(design.noise.cpu().numpy().clip(-5, 5))
        weights = scipy.stats.poisson.ppf(quantiles, 1)[:, design.clusters] * design.weights.cpu().numpy()
        if not has_fit_parameter(self.regressor, "sample_weight"):
            weights = np.floor(weights + rng.random(weights.shape))
        self._weights = weights
        # The weights have a mean square of 2, which would double this noise's variance.
        self._unit_noise = rng.normal(0, 0.5**0.5, weights.shape)
        self._unseen: Array | float = 0.0

    def tune(self, targets: Tensor, final: bool) -> None:
        """Find the noise that the rows do not show, from each row's errors in the draws that left it out."""
        design, self._unseen = self._design, 0.0
        self.refit(targets.expand(design.n_draws, -1))
        fitted = np.zeros_like(self._weights)
        for component in design.components:
            rows = design.rows(component)
            with self._explained():
                by_action = self.predict(design.inputs[rows], component)
            fitted[:, rows] += taken(by_action, design.actions[rows]).cpu().numpy()
        is_out = self._weights == 0
        is_out |= ~is_out.any(0)
        noise = CellNoise.of(design, targets - design.tensor(fitted.mean(0, where=is_out)))
        self._unseen = by_row(design, noise.unseen).sqrt().cpu().numpy()

    def refit(self, targets: Tensor) -> None:
        design, shifted = self._design, targets.cpu().numpy() + self._unseen * self._unit_noise
        inputs, actions = design.inputs.cpu().numpy(), design.actions.cpu().numpy()
        groups = np.repeat(np.arange(design.n_groups), design.counts.sum(1))
        calls = (
            delayed(_fit_draw)(
                self.regressor, seed, inputs, actions, groups, own, weights, design.n_actions, design.shared
            )
            for seed, own, weights in zip(self._seeds, shifted, self._weights, strict=True)
        )
        with self._explained():
            self._fits: list[list[Fits]] = Parallel()(calls)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            counts = self._design.counts
            raise ValueError(
                f"{type(self.regressor).__name__} failed: {str(error).rstrip('.')}. It is fitted to a "
                "resample of each group's rows for each action, of which the fewest are "
                f"{counts[counts > 0].min()}. Its inputs are an array of standardized columns, and its "
                "targets can be negative."
            ) from error

    def predict(self, inputs: Tensor, component: int) -> Tensor:
        states = inputs.cpu().numpy()
        values = [[_predict(fits.get(component), states) for fits in by_action] for by_action in self._fits]
        return torch.as_tensor(np.array(values), dtype=inputs.dtype, device=inputs.device).mT

    def snapshot(self) -> Backfitting:
        copy = clone(self)
        copy._fits = self._fits
        return copy

    def get_state(self) -> dict[str, Tensor]:
        raise NotImplementedError(
            f"A model file holds data and no code, and a fitted {type(self.regressor).__name__} cannot be "
            "stored as data. Fit one of the package's own classes, such as RandomForest(), or keep this "
            "model with joblib.dump, whose files run code when they are loaded."
        )

    def set_state(self, state: dict[str, Tensor]) -> None:
        raise NotImplementedError("A fitted scikit-learn regressor cannot be read from data.")


@contextmanager
def _seeded_globally(seed: int) -> Iterator[None]:
    """For what has no `random_state` to set, such as SVR or the shuffled folds of a search."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def _fit_draw(
    regressor: Any,
    seed: int,
    inputs: Array,
    actions: Codes,
    groups: Codes,
    targets: Array,
    weights: Array,
    n_actions: int,
    shared: bool,
) -> list[Fits]:
    """By action. The seed is the same at every iteration, or its noise would keep the loop from settling."""
    settings = regressor.get_params()
    unseeded = [
        name for name in settings if name.split("__")[-1] == "random_state" and settings[name] is None
    ]
    regressor = clone(regressor).set_params(**dict.fromkeys(unseeded, seed))
    by_action = []
    with _seeded_globally(seed):
        for action in range(n_actions):
            rows = (actions == action) & (weights > 0)
            if shared and not rows.any():
                by_action.append({0: DummyRegressor().fit(inputs, targets)})
            else:
                sample = inputs[rows], groups[rows], targets[rows], weights[rows]
                by_action.append(_backfit(regressor, *sample, shared))
    return by_action


def _backfit(
    regressor: Any, inputs: Array, groups: Codes, targets: Array, weights: Array, shared: bool
) -> Fits:
    """Start g_s from the background, or from the mean of two halves of the groups. Then fit each g_k, g_s,
    and each g_k again.

    A flexible g_s that started from all rows would leave nothing for g_k, and one that started from the last
    iteration's would never let go of it.
    """

    def fit(rows: Any, left: Array) -> Any:
        return _fit(regressor, inputs[rows], left[rows], weights[rows])

    present = np.unique(groups)
    members = {group: groups == group for group in present.tolist() if group}
    if not shared:
        return {group: fit(rows, targets) for group, rows in members.items()}
    if len(present) == 1:
        return {0: fit(slice(None), targets)}
    is_first = np.isin(groups, present[::2])
    sources = [is_first, ~is_first] if present[0] else [groups == 0]
    left = targets - np.mean([_predict(fit(source, targets), inputs) for source in sources], axis=0)
    common = targets.copy()
    for rows in members.values():
        common[rows] -= _predict(fit(rows, left), inputs[rows])
    g_s = fit(slice(None), common)
    left = targets - _predict(g_s, inputs)
    return {0: g_s} | {group: fit(rows, left) for group, rows in members.items()}


def _fit(regressor: Any, inputs: Array, targets: Array, weights: Array) -> Any:
    """A regressor that takes no weights, as a pipeline does not, is given each row that many times."""
    if has_fit_parameter(regressor, "sample_weight"):
        return clone(regressor).fit(inputs, targets, sample_weight=weights)
    rows = np.arange(len(inputs)).repeat(weights.astype(int))
    return clone(regressor).fit(inputs[rows], targets[rows])


def _predict(fitted: Any, inputs: Array) -> Array:
    return np.zeros(len(inputs)) if fitted is None or not len(inputs) else np.ravel(fitted.predict(inputs))
