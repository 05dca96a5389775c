import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from nested_q import _bellman

every_backup = pytest.mark.parametrize("backup", [_bellman.greedy, _bellman.debiased])


def noise(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def test_targets_by_hand():
    rewards, discounts = torch.tensor([1.0, 2.0]), torch.tensor([0.5, 0.0])
    values = torch.tensor([[4.0, 9.0], [-6.0, 9.0]])
    assert _bellman.targets(rewards, discounts, values).tolist() == [[3, 2], [-2, 2]]
    assert _bellman.targets(rewards, discounts, values, (0, 2.5)).tolist() == [[2.5, 2], [0, 2]]


def test_each_draw_takes_its_own_maximum():
    assert _bellman.greedy(torch.tensor([[[1.0, 2.0]], [[5.0, 3.0]]])).tolist() == [[2], [5]]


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


def test_debiasing_removes_most_optimism_at_ties():
    # Three actions are all worth 0, and each is estimated with unit error.
    q = noise(0, 1, 4000, 3) + noise(1, 128, 4000, 3)
    assert _bellman.greedy(q).mean() == pytest.approx(math.sqrt(2) * 1.5 / math.sqrt(math.pi), abs=0.04)
    by_draw = _bellman.debiased(q).mean(1)
    assert by_draw.min() < 0.1
    assert by_draw.mean() < 0.6


def test_a_geometric_tail_is_summed_and_anything_else_is_left():
    earlier = torch.tensor([[1.0, 2.0], [1.0, 0.0], [0.0, 0.0]])
    change = torch.tensor([[0.8, 1.6], [0.0, 0.5], [0.0, 0.0]])
    assert_close(_bellman.leap(change.split(1, 1), earlier.split(1, 1), 10), torch.tensor([[4.0], [0], [0]]))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, 2, 10, False), (10, 20)),
        ((1, 2, 10, True), (1, 20)),
        ((-2, -1, 10, True), (-20, -1)),
        ((-1, 0, math.inf, True), (-math.inf, 0)),
    ],
)
def test_attainable_range(arguments, expected):
    assert _bellman.attainable(*arguments) == expected
