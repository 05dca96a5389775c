import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad
from scipy.stats import norm
from torch.testing import assert_close

from nested_q._fqi import bellman
from nested_q._fqi.extrapolation import Anderson, remaining_multiples
from nested_q._fqi.ranges import held_within

every_backup = pytest.mark.parametrize("backup", [bellman.greedy, bellman.debiased])


def noise(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def test_targets_by_hand():
    rewards, discounts = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.5, 0.0]])
    values = torch.tensor([[4.0, 9.0], [-6.0, 9.0]])
    assert bellman.targets(rewards, discounts, values).tolist() == [[3, 2], [-2, 2]]
    assert bellman.targets(rewards, discounts, values, (0, 2.5)).tolist() == [[2.5, 2], [0, 2]]


def test_each_draw_takes_its_own_maximum():
    assert bellman.greedy(torch.tensor([[[1.0, 2.0]], [[5.0, 3.0]]])).tolist() == [[2], [5]]


@every_backup
def test_a_clear_lead_gives_the_leaders_draws(backup):
    q = noise(0, 50, 4, 3) + torch.tensor([0, 100, 0])
    assert_close(backup(q), q[:, :, 1])


@every_backup
def test_draws_that_agree_give_the_maximum(backup):
    q = torch.tensor([[1.0, 1.0, 0.0], [0.0, 2.0, 3.0]]).double().expand(5, -1, -1)
    assert_close(backup(q), q.amax(2))


@every_backup
@given(seed=st.integers(0, 99), shift=st.floats(-100, 100), scale=st.floats(0.01, 100))
def test_backups_follow_units_and_ignore_forbidden_actions(backup, seed, shift, scale):
    q = noise(seed, 20, 5, 3)
    assert_close(backup(q * scale + shift), backup(q) * scale + shift)
    assert_close(backup(q.flip(2)), backup(q))
    allowed = (torch.arange(4) < 3).expand(5, -1)
    assert_close(backup(torch.cat([q, 9 + noise(0, 20, 5, 1)], dim=2), allowed), backup(q))


@pytest.mark.parametrize("actions", [2, 3, 5])
def test_at_exact_ties_the_most_corrected_draws_meet_the_truth_and_do_not_pass_it(actions):
    # All actions are worth 0, and each is estimated with unit error.
    q = noise(0, 1, 4000, actions) + noise(1, 128, 4000, actions)
    mean_maximum = quad(lambda x: x * actions * norm.pdf(x) * norm.cdf(x) ** (actions - 1), -9, 9)[0]
    optimism = math.sqrt(2) * mean_maximum
    assert bellman.greedy(q).mean() == pytest.approx(optimism, abs=0.04)
    by_draw = bellman.debiased(q).mean(1)
    assert by_draw.quantile(0.05) == pytest.approx(0, abs=0.07 * optimism)
    assert by_draw.mean() < optimism / 2


@pytest.mark.parametrize("lead", [1, 2, 3])
def test_at_a_small_lead_the_debiased_draws_lie_on_both_sides_of_the_truth(lead):
    q = noise(0, 1, 4000, 3) + noise(1, 128, 4000, 3) + torch.tensor([lead, 0, 0])
    by_draw = bellman.debiased(q).mean(1) - lead
    assert by_draw.quantile(0.05) < 0 < by_draw.quantile(0.95)
    assert abs(by_draw.mean()) < 0.2


def test_the_expectation_by_hand():
    q, policy = torch.tensor([[[1.0, 3.0], [4.0, 8.0]]]), torch.tensor([[0.5, 0.5], [1.0, 0.0]])
    assert bellman.expectation(q, policy).tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (bellman.greedy, [(3, 3)]),
        (bellman.debiased, [(3, 3, 3), (3,)]),
        (bellman.expectation, [(3, 3, 3), (3,)]),
        (bellman.targets, [(3,), (1, 3), (3, 3)]),
    ],
)
def test_a_missing_axis_is_refused(function, shapes):
    with pytest.raises(ValueError, match="axes"):
        function(*map(torch.ones, shapes))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, 2, 10), (10, 20)),
        ((-1, 0, math.inf), (-math.inf, 0)),
    ],
)
def test_return_bounds(arguments, expected):
    assert bellman.return_bounds(*arguments) == expected


def changes_of(matrix, n):
    """Of x ← matrix @ x + 1 from 0, as one draw in one span, and the last iterate."""
    iterates = [torch.zeros(len(matrix)).double()]
    for _ in range(n):
        iterates.append(matrix @ iterates[-1] + 1)
    return [[(b - a)[None]] for a, b in pairwise(iterates)], iterates[-1]


def test_extrapolation_finds_the_fixed_point_of_a_linear_recursion():
    matrix = torch.tensor([[0.9, 0.05, 0], [0, 0.6, -0.3], [0, 0.3, 0.6]]).double()
    changes, last = changes_of(matrix, 4)
    found = last + remaining_multiples(changes, 20)[0] @ torch.cat([span for (span,) in changes])
    assert_close(found, torch.linalg.solve(torch.eye(3) - matrix, torch.ones(3).double()), rtol=0.01, atol=0)


@pytest.mark.parametrize("rate", [0.0, 1.2])
def test_a_recursion_that_has_ended_or_diverges_is_not_extrapolated(rate):
    changes, _ = changes_of(rate * torch.eye(2).double(), 5)
    assert not remaining_multiples(changes[1:], 20).any()


def test_a_recursion_that_circles_its_fixed_point_is_brought_to_it():
    """Rotations by many angles keep every distance, and are too many to extrapolate."""
    turns = torch.polar(torch.ones(40), torch.linspace(0.5, 6, 40))
    values, extrapolation = [torch.ones(1, 80)], Anderson(horizon=1)
    for _ in range(200):
        old = values[0]
        values[0] = torch.view_as_real(torch.view_as_complex(old.view(1, 40, 2)) * turns).flatten(1)
        extrapolation.extrapolate(values, [values[0] - old])
    assert values[0].square().mean() < 1e-3


def test_values_beyond_a_bound_keep_their_order():
    held = held_within(torch.tensor([-9, -2, 0.3, 1.5, 40]).double(), (0, 1))
    assert (held.diff() > 0).all()
    assert held.tolist() == pytest.approx([0, 0, 0.3, 1, 1], abs=1e-7)
    assert 0 <= held.min() < held.max() <= 1
