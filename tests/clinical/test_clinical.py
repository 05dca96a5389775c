import gymnasium
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import accuracy_score, f1_score

import nested_q as nq
from nested_q._studies import clinical as study
from nested_q._studies import clinical_figures
from nested_q.cli import main
from nested_q.clinical import simulate, simulated_value
from nested_q.envs import NestedElectrolyte, PotassiumReward


def test_the_reward_is_the_corrected_formula():
    k = np.array([2.0, 3.4, 3.5, 4.5, 4.6, 7.0])
    high, low = (k > 4.5) * 10 * expit(3.5 * (k - 5.5)), (k < 3.5) * 10 * (1 - expit(3.5 * (k - 2.5)))
    assert_allclose(PotassiumReward()(k, False, True), -1 - high - low)
    assert_allclose(PotassiumReward((2, 3, 5, 7), death=11)(k, True, False, True), -13 - 5 * high - 7 * low)
    assert PotassiumReward(sigma=1, target=(4, 5))(7, False, False) == pytest.approx(-10 * expit(1))


@pytest.mark.parametrize(
    "settings", [{"weights": (1, 1)}, {"target": (5, 4)}, {"death": -1}, {"sigma": np.nan}]
)
def test_a_wrong_reward_is_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        PotassiumReward(**settings)


def test_the_simulator_passes_the_checker_and_renal_patients_clear_a_dose_more_slowly():
    check_env(gymnasium.make("nested_q/NestedElectrolyte-v0", impairment=0.6).unwrapped)

    def share_left(impairment):
        env, levels = NestedElectrolyte(impairment), []
        for dose in (0, 2):
            rng = np.random.default_rng(0)
            first = env._advance(env._start(500, rng), np.full(500, dose), rng)[0]
            levels.append([first[:, 0].mean(), env._advance(first, np.zeros(500, int), rng)[0][:, 0].mean()])
        rise, left = np.subtract(*levels[::-1])
        return left / rise

    assert share_left(0) + 0.1 < share_left(0.6) < 1


def test_the_logged_propensities_recover_another_policys_true_value():
    cohort = simulate(6000, 6000)
    assert "Simulated" in str(cohort)
    small = simulate()
    assert small.table.groupby("group")["subject_id"].nunique().tolist() == [400, 123]
    model = nq.NFQI(nq.approximators.GaussianProcess(inducing_points=16), gamma=0.5, draws=16)
    model.fit(small.transitions())
    found = nq.ope.evaluate(
        cohort.transitions(), model, cohort.table["propensity"], 0.9, 2, "pdis", level=0.999
    )
    truth, logged = (simulated_value(own, horizon=2, patients=20_000)["value"] for own in (model, None))
    assert ((found["lower"] < truth.to_numpy()) & (truth.to_numpy() < found["upper"])).all()
    assert_allclose(found["logged"], logged, rtol=0.1)
    assert (truth > logged).all()


def test_agreement_matches_scikit_learn():
    data = simulate(30, 20).transitions()
    recommended = np.where(np.arange(len(data)) % 3, data.actions, 1)
    for code, line in study.agreement(data, recommended).iterrows():
        pair = data.actions[data.groups == code], recommended[data.groups == code]
        assert_allclose(
            [line["accuracy"], line["f1"]], [accuracy_score(*pair), f1_score(*pair, average="macro")]
        )
        assert line["f1_lower"] < line["f1"] < line["f1_upper"]


def test_reproduce_clinical_writes_its_tables_and_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(clinical_figures, "APPROXIMATORS", ["linear"])
    command = ["reproduce", "clinical", "--quick", "--jobs", "1", "--out", str(tmp_path)]
    assert "Simulated" in CliRunner().invoke(main, command, catch_exceptions=False).stdout
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "simulated-figure-6-linear-NFQI",
        "simulated-figure-6-linear-FQI",
        "simulated-figure-7",
    }
    majority = pd.read_csv(tmp_path / "simulated-table-1.csv").query("model == 'majority'")
    table = simulate().table
    assert_allclose(majority["accuracy"], (table["action"] == "none").groupby(table["group"]).mean())
    assert pd.read_csv(tmp_path / "simulated-off-policy.csv")[["value", "true_value"]].notna().all(axis=None)
