"""A search for the cut points, bends and products of columns that a nested regression's residuals call for.

A term is the product of two factors, and a factor is one shape of one column. The shapes are fixed, so they
tell nothing of any patient.

References:
    Friedman (1991), Multivariate adaptive regression splines, Annals of Statistics 19, as the manual of
    SAS's ADAPTIVEREG describes its forward selection.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ._blocks import add_at
from .base import Design

CONSTANT, LINE = 0, 1
_CUTS, _BENDS = np.arange(-2, 2.01, 0.125), np.arange(-1.5, 1.51, 0.5)
"""In standard deviations."""
_BUMP_WIDTH, REACH = 0.7, 4.0
"""In standard deviations. Beyond the reach an input is held, so that no outlier's value explodes."""
_N_SHAPES = 2 + len(_CUTS) + 2 * len(_BENDS)
_SIZES = (0.0, 0.03, 0.1, 0.3, 1.0)
"""Of a term's coefficients, beside the noise. Each is as likely as the others."""
_MOST_ADDED, _MOST_PARENTS = 8, 4
"""They bound the time of one search."""
_CHANCES_PER_COLUMN = 6
"""About how many independent tries a column's shapes amount to."""


def shaped(values: Tensor, shapes: Tensor) -> Tensor:
    """Each column of the (row, column) values in its own shape."""
    centres = values.new_tensor([0, 0, *_CUTS, *_BENDS, *_BENDS])[shapes]
    kinds = torch.bucketize(
        shapes.contiguous(), shapes.new_tensor([0, 1, 1 + len(_CUTS), _N_SHAPES - 1 - len(_BENDS)])
    )
    curves = (
        torch.ones_like,
        lambda own: own.clamp(-REACH, REACH),
        lambda own: (own > 0).to(own.dtype),
        lambda own: (-0.5 * (own / _BUMP_WIDTH) ** 2).exp(),
        lambda own: (own / _BUMP_WIDTH).tanh(),
    )
    values = values - centres
    for kind in kinds.unique().tolist():
        values[:, kinds == kind] = curves[kind](values[:, kinds == kind])
    return values


def evaluated(inputs: Tensor, terms: Tensor) -> Tensor:
    """(row, term), where a term is (column, shape, column, shape)."""
    return shaped(inputs[:, terms[:, 0]], terms[:, 1]) * shaped(inputs[:, terms[:, 2]], terms[:, 3])


class TermSearch:
    """Rows are summed by cell and by bin of each column, which scores all of a column's shapes at once."""

    def __init__(self, design: Design) -> None:
        self._design, inputs = design, design.inputs
        edges = design.tensor([-3, -2.5, *_CUTS, 2.5, 3])
        middles = torch.cat([edges[:1] - 0.4, (edges[1:] + edges[:-1]) / 2, edges[-1:] + 0.4])
        self._shapes = shaped(
            middles[:, None].repeat(1, _N_SHAPES), design.tensor(np.arange(_N_SHAPES)).long()
        )
        self._sizes = design.counts.ravel().tolist()
        cells = design.tensor(np.repeat(np.arange(len(self._sizes)), self._sizes)).long()
        bins = torch.bucketize(inputs.contiguous(), edges) + len(middles) * cells[:, None]
        columns = torch.arange(inputs.shape[1], device=inputs.device)
        self._bins = (bins + len(self._sizes) * len(middles) * columns).T.contiguous()
        self._lines = inputs.clamp(-REACH, REACH)

        # Each shape less its column's line, which the regression has already.
        shares = self._by_bin(design.weights).sum(1)[..., None] / design.weights.sum()
        centred = self._shapes - (shares * self._shapes).sum(1, keepdim=True)
        line = centred[..., LINE, None]
        slopes = (shares * centred * line).sum(1, True) / (shares * line**2).sum(1, True).clamp_min(1e-12)
        slopes[..., LINE] = 0
        self._beyond_line = centred - slopes * line

    def _by_bin(self, values: Tensor) -> Tensor:
        """(column, cell, bin) sums of (row,) values."""
        sums = values.new_zeros(len(self._bins), len(self._sizes), len(self._shapes))
        add_at(sums.view(-1), self._bins.view(-1), values.repeat(len(self._bins)))
        return sums

    def _evidence(self, scores: Tensor, information: Tensor) -> tuple[Tensor, Tensor]:
        """Log Bayes factors that each candidate adds to the level, and that it varies by action or group.

        Both arguments are (cell, candidate), for candidates with a mean square of 1 and a noise of 1.
        """
        design, basis = self._design, self._design.action_basis
        scores, information = (one.unflatten(0, design.counts.shape) for one in (scores, information))
        variances = design.tensor(_SIZES)[:, None, None] ** 2

        def of_coefficients(own: Tensor, precision: Tensor) -> Tensor:
            shrunk = variances * own.flatten(0, -2) ** 2 / (1 + variances * precision.flatten(0, -2))
            by_size = (shrunk - (variances * precision.flatten(0, -2)).log1p()).sum(1) / 2
            return by_size.logsumexp(0) - math.log(len(_SIZES))

        def less_mean(own: Tensor, weights: Tensor, axis: int) -> Tensor:
            return own - weights * own.sum(axis, True) / weights.sum(axis, True).clamp_min(1e-12)

        members, totals = design.tensor(design.membership[:, 1:].T), information.sum(1)
        level = of_coefficients(scores.sum((0, 1))[None], totals.sum(0)[None])
        by_action, varies = less_mean(scores, information, 1), torch.zeros_like(level)
        for part in range(1, basis.n_parts):
            loadings = design.tensor(basis.whole[:, basis.whole_parts == part].T)
            loadings = loadings / loadings.square().sum(0).mean().sqrt().clamp_min(1e-12)
            own, precision = loadings @ by_action, loadings**2 @ information
            varies += of_coefficients(own.sum(0), precision.sum(0)).clamp_min(0)
            if len(members):
                own = torch.tensordot(members, less_mean(own, precision, 0), 1)
                varies += of_coefficients(own, torch.tensordot(members, precision, 1)).clamp_min(0)
        if len(members):
            varies += of_coefficients(
                members @ less_mean(scores.sum(1), totals, 0), members @ totals
            ).clamp_min(0)
        # Until a level is fitted, the habit makes it look like a difference between actions.
        return level, varies - level.clamp_min(0) / 2

    def _scored(self, scores: Tensor, squares: Tensor, spreads: Tensor) -> Tensor:
        """(2, candidate), from (cell, candidate) sums: of the residuals times each candidate, of its squares,
        and of the first's squares. The observed variance is too small where an event is rare, and the pooled
        one where noise varies, so the larger counts."""
        units = squares.sum(0) / self._design.weights.sum()
        scores = scores * (squares / spreads.maximum(squares).clamp_min(1e-12)).sqrt()
        gains = (units > 1e-4) / units.clamp_min(1e-4)
        return torch.stack(self._evidence(scores * gains.sqrt(), squares * gains))

    def _with_shapes(self, parent: Tensor, residuals: Tensor) -> Tensor:
        """(2, column and shape) for the products of the (row,) parent with every factor."""
        weights, shapes = self._design.weights, self._beyond_line
        sums = (
            self._by_bin(weights * parent * residuals) @ shapes,
            self._by_bin(weights * parent**2) @ shapes**2,
            self._by_bin((weights * parent * residuals) ** 2) @ shapes**2,
        )
        return self._scored(*(own.transpose(0, 1).flatten(1) for own in sums))

    def _of_pairs(self, residuals: Tensor) -> Tensor:
        """(2, column and column)"""
        weights, lines = self._design.weights, self._lines

        def by_cell(values: Tensor, factors: Tensor) -> Tensor:
            cells = zip(values.split(self._sizes), factors.split(self._sizes), strict=True)
            return torch.stack([((own.T * each) @ own).triu(1).flatten() for each, own in cells])

        return self._scored(
            by_cell(weights * residuals, lines),
            by_cell(weights, lines**2),
            by_cell((weights * residuals) ** 2, lines**2),
        )

    def __call__(self, residuals: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """New terms, and whether each varies by action or group. The residuals are in units of the noise."""
        width, found = self._lines.shape[1], []

        def offer(evidence: Tensor, first: tuple[int, int] | None, tries: float) -> None:
            """The best for each column, where it beats the odds against so many tries."""
            heights, seconds = evidence.view(2, width, -1).max(2)
            for varies, column in (heights > math.log(tries)).nonzero().tolist():
                second = int(seconds[varies, column])
                term = (*first, column, second) if first else (column, LINE, second, LINE)
                found.append((float(heights[varies, column]) - math.log(tries), bool(varies), term))

        singles = self._with_shapes(torch.ones_like(residuals), residuals).view(2, width, -1)
        singles[..., LINE] += math.log(_CHANCES_PER_COLUMN)
        offer(singles, (0, CONSTANT), _CHANCES_PER_COLUMN * width)
        offer(self._of_pairs(residuals), None, 1 + width**2)
        parents = known[known[:, 1] == CONSTANT][:_MOST_PARENTS]
        for parent, values in zip(parents.tolist(), evaluated(self._design.inputs, parents).T, strict=True):
            evidence = self._with_shapes(values - values.mean(), residuals)
            offer(evidence, (parent[2], parent[3]), (_CHANCES_PER_COLUMN * width) ** 2)
        return self._distinct(sorted(found, reverse=True), known)

    def _distinct(
        self, found: list[tuple[float, bool, tuple[int, ...]]], known: Tensor
    ) -> tuple[Tensor, Tensor]:
        terms = known.new_tensor([term for *_, term in found]).view(-1, 4)
        varies = known.new_tensor([varies for _, varies, _ in found]).bool()
        values = evaluated(self._design.inputs[:: 1 + len(self._lines) // 1000], terms)
        values = torch.nn.functional.normalize(values - values.mean(0), dim=0)
        # Of terms that are alike, the clearest stands for all until the next search.
        is_echo = (((values.T @ values).abs() > 0.5) & (varies[:, None] == varies)).triu(1).any(0)
        ranks = torch.where(varies, (varies & ~is_echo).cumsum(0), (~varies & ~is_echo).cumsum(0))
        kept = ~is_echo & (ranks <= _MOST_ADDED)
        return terms[kept], varies[kept]
