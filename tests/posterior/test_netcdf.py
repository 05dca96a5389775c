"""Whatever the labels, an export saves to netCDF and reads back."""

import arviz
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import trial, trial_table

import nested_q as nq
from nested_q._tables.labels import label_array
from nested_q.approximators import HierarchicalLinear

DAYS = pd.date_range("2024-01-01", periods=2)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([(500, "high"), (0, "low")], ["(500, 'high')", "(0, 'low')"]),
        ([1, "none"], ["1", "none"]),
        ([1, "1"], ["1", "'1'"]),
        (["mg/dl", "é"], None),
        ([False, True], None),
        ([0.5, 2], None),
        ([2**70, 1], [str(2**70), "1"]),
        (list(pd.interval_range(0, 2)), ["(0, 1]", "(1, 2]"]),
        (list(DAYS), None),
        (list(DAYS - DAYS[0]), None),
        (list(DAYS.tz_localize("UTC")), ["2024-01-01 00:00:00+00:00", "2024-01-02 00:00:00+00:00"]),
        (list(DAYS.date), ["2024-01-01", "2024-01-02"]),
        (list(DAYS.to_period()), ["2024-01-01", "2024-01-02"]),
    ],
    ids=str,
)
def test_labels_of_any_kind(labels, expected, tmp_path):
    draws, index = np.arange(12.0).reshape(3, 2, 2), pd.Index(labels, tupleize_cols=False)
    q = nq.Posterior(draws, index, "a method", label_array(labels), np.ones((2, 2), bool))
    q.to_arviz().to_netcdf(path := str(tmp_path / "q.nc"))
    found = arviz.from_netcdf(path).posterior
    assert_array_equal(found["Q"][0], draws)
    assert found.indexes["state"].tolist() == (expected or labels)


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_a_model_with_combined_actions_and_slashes(tmp_path):
    frame = trial_table().replace({"renal": "eGFR<60 ml/min"}).rename(columns={"level": "mmol/l"})
    frame["night"] = frame.index % 2 == 0
    data = trial(
        frame,
        state=["mmol/l"],
        action=["dose", "night"],
        group=["kidney", "site"],
        background={"kidney": "typical"},
    )
    model = nq.NFQI(HierarchicalLinear(), gamma=0, draws=16).fit(data)
    exports = [model.to_arviz(), nq.different_rules(model, data).to_arviz()]
    for number, exported in enumerate(exports):
        exported.to_netcdf(path := str(tmp_path / f"{number}.nc"))
        assert arviz.from_netcdf(path).posterior.equals(exported.posterior)
