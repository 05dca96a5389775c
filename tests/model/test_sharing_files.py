"""A saved file holds no logged value, in the table's units or in the model's."""

import io
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import SplineTransformer
from support import QUICK

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

MODELS = {
    **{name: nq.NFQI(one, support=True) for name, one in QUICK.items()},
    "formula": nq.NFQI(HierarchicalLinear(formula="bs(age, df=4) + level")),
    "basis": nq.NFQI(HierarchicalLinear(SplineTransformer(knots="quantile"))),
    "stack": nq.NFQI(nq.Stack({"a": nq.FactoredModel(QUICK["gp"]), "b": QUICK["forest"]}, {"a": 1, "b": 1})),
    "factored rule": nq.NFQI(nq.FactoredModel(), support=True, rule_depth=2),
    "stages": nq.NFQI(QUICK["gp"], horizon=3),
}


def table():
    """Age is fixed for each patient, so a mean of one patient's rows would give it away too."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.arange(60).repeat(3), "t": np.tile(range(3), 60)})
    rows["age"], rows["level"] = rng.normal(60, 10, 60).repeat(3), rng.lognormal(1, 1, 180)
    rows["group"] = np.select([rows["id"] < 2, rows["id"] < 15], ["tiny", "renal"], "typical")
    rows["a"], rows["done"] = rng.choice(["treat", "wait"], 180), rows["t"] == 2
    return rows.assign(r=(rows["a"] == "treat") * (rows["age"] - 60) / 5 + rng.normal(size=180))


def contents(path):
    with zipfile.ZipFile(path) as archive:
        text = archive.read("manifest.json").decode()
        arrays = {
            name: np.load(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
            if name.endswith("npy")
        }
    return arrays | {"manifest": np.array(re.findall(r"-?\d+\.\d+(?:e-?\d+)?", text), float)}


def matches(stored, logged):
    """To within double precision or, for what is stored so, to the same single-precision number."""
    if stored.dtype == np.float32:
        return np.isin(logged.astype(np.float32), stored)
    ordered = np.r_[-np.inf, np.sort(stored[np.isfinite(stored)], axis=None), np.inf]
    above = ordered.searchsorted(logged)
    return np.minimum(ordered[above] - logged, logged - ordered[above - 1]) < 1e-11


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_file_holds_no_logged_value(name, tmp_path):
    rows, roles = table(), {"episode": "id", "time": "t", "action": "a", "reward": "r", "terminal": "done"}
    data = nq.Transitions.from_frame(
        rows, state=["age", "level"], group="group", background="typical", **roles
    )
    MODELS[name].set_params(draws=8).fit(data).save(tmp_path / "m.nq")
    stored, states = contents(tmp_path / "m.nq"), rows[["age", "level"]].to_numpy()
    scaled = [
        (states - stored[key][:2]) * stored[key.replace("mean", "gain")][:2]
        for key in stored
        if re.fullmatch(r"(stage\d/)?mean.npy", key)
    ]
    logged = np.unique(np.concatenate([states, rows["r"], *scaled], axis=None))
    assert matches(np.r_[0.5, logged[3]], logged).sum() == 1
    for key, values in stored.items():
        if values.dtype.kind == "f":
            # Among very many single-precision weights, one may match by chance.
            assert matches(values, logged).sum() <= (values.dtype == np.float32) * values.size / 1e4, key


def test_a_group_of_few_patients_is_filled_from_all():
    rows = table().assign(age=lambda rows: rows["age"].mask(rows["id"] == 0))
    roles = {"episode": "id", "time": "t", "action": "a", "reward": "r", "terminal": "done"}
    with pytest.warns(nq.DataWarning, match="under 5 subjects of group 'tiny'"):
        data = nq.Transitions.from_frame(rows, state="age", group="group", impute="median", **roles)
    assert data.states[0, 0] == rows["age"].median()
