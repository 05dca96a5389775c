import numpy as np
import pytest

from nested_q._dynamics.cell_effects import CellEffects

SHAPE, ROWS = (1, 100, 5), 10_000


@pytest.mark.parametrize("scale", [0, 0.2, 0.4])
def test_effects_are_shrunk_as_if_their_variance_were_known(scale):
    rng = np.random.default_rng(0)
    cells, truth = np.arange(ROWS) % 500, rng.normal(0, scale, 500)
    residuals = truth[cells] + rng.standard_normal(ROWS)
    effects = CellEffects(cells, np.arange(ROWS), SHAPE)
    found = effects.fit(residuals).ravel()
    oracle = np.bincount(cells, residuals) * scale**2 / (1 + 20 * scale**2)
    error, least = (np.sqrt(np.mean((own - truth) ** 2)) for own in (found, oracle))
    assert error < 1.1 * least + 0.01
    assert effects.deviations(100, rng).std() == pytest.approx(least, abs=0.045)


def test_a_subjects_own_repeats_are_no_evidence():
    rng, subjects = np.random.default_rng(0), np.arange(ROWS) // 10
    cells = subjects % 500
    residuals = rng.normal(0, 0.7, ROWS // 10)[subjects] + rng.normal(0, 0.7, ROWS)
    by_subject, by_row = (
        CellEffects(cells, own, SHAPE).fit(residuals) for own in (subjects, np.arange(ROWS))
    )
    assert by_subject.std() < 0.4 * by_row.std()
