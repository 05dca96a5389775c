"""SHAP values of the posterior mean of Q, and of its shared and group parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ._tables.labels import label_array, position_of, stacked
from ._utils.arrays import Array, Codes
from ._utils.extras import optional
from ._utils.html import captioned
from .approximators._checks import require_choice, require_counts
from .errors import DataError
from .model import NFQI
from .model._estimator import fitted
from .model._fitted import Fitted, States
from .transitions import Transitions

PARTS = ("Q", "shared", "group")
_MOST_EXACT_COLUMNS = 7
"""Exact values cost 2ⁿ evaluations, which is over twice the permutations' from here on."""
_PERMUTATIONS = 2
"""Each is run forwards and backwards. Set by hand."""


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """SHAP values for the parts "Q", "shared" (g_s) and "group" (g_k). The last two add up to the first."""

    values: dict[str, Array]
    """By part, (state, column, action)."""
    base: dict[str, Array]
    """By part, (state, action): the mean over the reference states of that state's group."""
    states: pd.DataFrame
    groups: NDArray[Any]
    actions: NDArray[Any]

    def _of(self, values: Array, action: Any, baseline: Any) -> Array:
        """The last axis narrowed to one action, or to its contrast with a baseline."""
        if action is None and baseline is None:
            return values
        own = values[..., [position_of(action, self.actions, "action")]]
        return own if baseline is None else own - values[..., [position_of(baseline, self.actions, "action")]]

    def importance(self, action: Any = None, baseline: Any = None) -> pd.DataFrame:
        """Mean absolute SHAP value by group, column and part: over all actions, of one, or of a contrast."""
        sizes = {part: np.abs(self._of(self.values[part], action, baseline)).mean(2) for part in PARTS}
        of_row, groups = pd.factorize(self.groups)
        tables = [
            pd.DataFrame({part: size[of_row == group].mean(0) for part, size in sizes.items()})
            .set_axis(self.states.columns.to_flat_index())
            .sort_values("Q", ascending=False, kind="stable")
            for group in range(len(groups))
        ]
        return stacked(tables, groups, ["group", "column"]).rename_axis(columns="part")

    def to_shap(self, action: Any, baseline: Any = None, *, part: str = "Q", group: Any = None) -> Any:
        """A `shap.Explanation` of one action or contrast, for that library's plots. None means all groups."""
        require_choice("part", part, PARTS)
        position_of(action, self.actions, "action")
        rows, groups = pd.factorize(self.groups)
        rows = rows >= 0 if group is None else rows == position_of(group, groups, "explained group")
        return optional("shap", "shap").Explanation(
            self._of(self.values[part], action, baseline)[rows, :, 0],
            self._of(self.base[part], action, baseline)[rows, 0],
            self.states.to_numpy()[rows],
            feature_names=list(map(str, self.states.columns)),
        )

    def _shown(self) -> tuple[str, pd.DataFrame]:
        return f"Mean absolute SHAP value over {len(self.states)} states and all actions", self.importance()

    def __repr__(self) -> str:
        return "\n".join(map(str, self._shown()))

    def _repr_html_(self) -> str:
        return captioned(*self._shown())


@contextmanager
def _numpy_state_restored() -> Iterator[None]:
    """shap seeds NumPy's global generator, and draws from it."""
    state = np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def _explain_group(
    fit: Fitted, states: Array, reference: Array, group: int, seed: int
) -> tuple[Array, Array]:
    """(state, column, 2, action) values and (state, 2, action) bases: the background's, then the group's."""
    shap, pool = optional("shap", "shap"), np.r_[reference, states]
    # shap takes values within 1e-8 for equal, whatever their unit, so it is given their row numbers.
    numbers = np.repeat(np.arange(len(pool), dtype=float)[:, None], pool.shape[1], axis=1)

    def mean_at(states: States) -> Array:
        return np.concatenate([q.mean for _, q in fit.posterior_chunks(states)])

    def mean_q(rows: Array) -> Array:
        mixed, repeats = np.unique(np.take_along_axis(pool, rows.astype(int), 0), axis=0, return_inverse=True)
        own = States(mixed, np.full(len(mixed), group), pd.RangeIndex(len(mixed)))
        total = mean_at(own)
        is_background = fit.schema.groups[group] == fit.schema.grouping.background
        return np.c_[total if is_background else mean_at(fit.in_background(own)), total][repeats]

    masker, n_columns = shap.maskers.Independent(numbers[: len(reference)], len(reference)), pool.shape[1]
    with _numpy_state_restored():
        if n_columns <= _MOST_EXACT_COLUMNS:
            explainer, evaluations = shap.ExactExplainer(mean_q, masker), 2**n_columns
        else:
            explainer = shap.PermutationExplainer(mean_q, masker, seed=seed)
            evaluations = _PERMUTATIONS * (2 * n_columns + 1)
        found = explainer(numbers[len(reference) :], max_evals=evaluations, silent=True)
    return found.values.reshape(*states.shape, 2, -1), found.base_values.reshape(len(states), 2, -1)


def _by_part(both: Array) -> dict[str, Array]:
    background, own = np.moveaxis(both, -2, 0)
    return dict(zip(PARTS, (own, background, own - background), strict=True))


def explain(
    model: NFQI,
    data: Transitions,
    states: Any = None,
    group: Any = None,
    *,
    sample: int = 50,
    reference: int = 25,
    seed: int = 0,
    stage: int | None = None,
) -> Explanation:
    """Interventional SHAP values of the posterior mean. They describe the model, not causes.

    They are exact for up to 7 state columns, and estimated from permutations beyond.

    Args:
        data: Each group's rows here supply the values that stand in for a column that is left out.
        states, group: What to explain, as for `NFQI.posterior`. By default, a sample of `data`.
        sample: Rows of each group to explain, when no states are given.
        reference: Rows of each group that stand in.
        stage: The one to explain. A model with a horizon needs it.

    References:
        Lundberg and Lee (2017), A unified approach to interpreting model predictions, NeurIPS.
    """
    require_counts(sample=sample, reference=reference)
    fit, (logged, logged_groups, logged_index) = fitted(model).with_background().locate_logged(data)
    rng = np.random.default_rng(seed)
    if fit.q.stages and stage is None:
        raise DataError("The model has a horizon. Give stage=, counted from 1.")
    if fit.schema.has_stages and stage is not None:
        logged_groups = np.where(logged[:, -1] == stage, logged_groups, -1)

    def some_rows(code: int, size: int) -> Codes:
        if code not in logged_groups:
            raise DataError(f"The data have no row of group {fit.schema.groups[code]!r} to compare with.")
        return np.sort(rng.permutation(np.flatnonzero(logged_groups == code))[:size])

    if states is None:
        codes = (
            np.setdiff1d(logged_groups, [-1])
            if group is None
            else [position_of(group, fit.schema.groups, "group")]
        )
        rows = np.concatenate([np.empty(0, int), *(some_rows(code, sample) for code in codes)])
        parsed, groups, index = logged[rows], logged_groups[rows], logged_index[rows]
    else:
        fit, (parsed, groups, index) = fit.locate(states, group, stage=stage)
    if not len(parsed):
        raise DataError("There are no states to explain.")
    values = np.empty((*parsed.shape, 2, len(model.actions_)))
    base = np.empty_like(values[:, 0])
    for code in np.unique(groups).tolist():
        own = groups == code
        values[own], base[own] = _explain_group(
            fit, parsed[own], logged[some_rows(code, reference)], code, seed
        )
    labels = label_array(fit.schema.groups[: groups.max() + 1])[groups]
    return Explanation(
        _by_part(values),
        _by_part(base),
        fit.schema.decode(parsed, index),
        labels,
        label_array(model.actions_),
    )
