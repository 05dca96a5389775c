import numpy as np
import pytest

from nested_q.approximators._sharing import blurred, count_subjects, means, pooled, shared_values


def test_a_value_is_kept_only_if_five_subjects_have_it():
    ages = np.repeat([20.0, 21, 23, 27, 34, 50, 50, 50, 50, 50, 99], 6)
    subjects = np.repeat(np.arange(11), 6)
    assert shared_values(ages, subjects).tolist() == [25, 50]
    assert blurred(ages[:, None], subjects)[::6, 0].tolist() == [25] * 5 + [50] * 6


def test_with_under_five_subjects_rows_are_averaged():
    assert shared_values(np.arange(11.0), np.zeros(11, int)).tolist() == [2, 7.5]
    assert shared_values(np.array([1.0, 2]), np.arange(2)).tolist() == [1.5]


@pytest.mark.parametrize("n_subjects", [5, 40])
def test_pooled_cells_have_five_subjects_and_stay_local(n_subjects):
    points = np.random.default_rng(0).normal(size=(200, 2)) + 100 * (np.arange(200) >= 100)[:, None]
    subjects = np.arange(200) % n_subjects
    cells = pooled(points, np.arange(200), subjects)
    assert count_subjects(cells, subjects).min() >= 5
    assert np.abs(means(points, cells)[cells] - points).max() < 5
