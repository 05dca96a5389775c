"""Actions that are combinations of several columns, wherever a label goes."""

import arviz
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main

ROLES = {"episode": "id", "time": "t", "state": ["x", "z"], "reward": "r", "terminal": "end"}
BEST, WORST = (500, "high"), (0, "low")


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(0), 240
    fluid, pressor = rng.choice([0, 100, 500], n), rng.choice(["low", "high"], n)
    reward = fluid / 500 + 2 * (pressor == "high") + rng.normal(0, 0.05, n)
    states = {"x": rng.normal(size=n), "z": rng.normal(size=n)}
    return pd.DataFrame(
        {"id": range(n), "t": 0, **states, "fluid": fluid, "pressor": pressor, "r": reward, "end": True}
    )


def read(frame, action=("fluid", "pressor")):
    return nq.Transitions.from_frame(frame, action=action, **ROLES)


@pytest.fixture(scope="module")
def model(frame):
    forbid = [(BEST, ("x", ">", 1))]
    return nq.NFQI(HierarchicalLinear(), draws=20, gamma=0, forbid=forbid).fit(read(frame))


def test_the_actions_are_the_combinations_seen(frame):
    seen = frame.query("fluid > 0 or pressor == 'low'")
    data = read(seen, ["fluid", "pressor"])
    assert data.action_labels == ((0, "low"), (100, "high"), (100, "low"), (500, "high"), (500, "low"))
    assert [data.action_labels[a] for a in data.actions] == list(zip(seen.fluid, seen.pressor, strict=True))
    assert read(frame, ["fluid"]).action_labels == (0, 100, 500)
    with pytest.raises(nq.DataError, match="each once"):
        read(frame, ["fluid", "fluid"])
    with pytest.raises(nq.DataError, match="combinations; the limit is 50"):
        read(frame.assign(fluid=frame.id % 10, pressor=frame.id // 10))


def test_numbers_and_ordered_categories_have_positions(frame):
    (levels, doses), (kinds, none) = read(frame).schema.action_factors()
    assert (levels.tolist(), doses.tolist()) == ([0, 0, 1, 1, 2, 2], [0, 100, 500])
    assert (kinds.tolist(), none) == ([0, 1] * 3, None)
    ranked = pd.Categorical(frame.pressor, ["low", "middle", "high"], ordered=True)
    declared = frame.assign(pressor=ranked, fluid=frame.fluid.astype("category"))
    (_, none), (_, ranks) = read(declared).schema.action_factors()
    assert (none, ranks.tolist()) == (None, [2, 0])
    ((levels, doses),) = read(frame, "fluid").schema.action_factors()
    assert (levels.tolist(), doses.tolist()) == ([0, 1, 2], [0, 100, 500])


@pytest.mark.parametrize(
    "form",
    [lambda a: a, pd.DataFrame.to_numpy, lambda a: a.to_numpy().tolist(), lambda a: a.apply(tuple, axis=1)],
)
def test_arrays_take_several_columns(frame, form):
    actions = form(frame[["fluid", "pressor"]])
    data = nq.Transitions.from_arrays(states=frame.x, actions=actions, rewards=frame.r, next_states=frame.x)
    assert data.action_labels == read(frame).action_labels
    assert data.actions.tolist() == read(frame).actions.tolist()


def test_a_tuple_is_a_label(model, frame, tmp_path):
    states = [[0.0, 0.0], [2.0, 0.0]]
    model.save(tmp_path / "m.nq")
    for one in (model, nq.load(tmp_path / "m.nq")):
        assert one.predict(states).shape == (2,)
        assert one.predict(states).tolist() == [BEST, (100, "high")]
    for usual in (WORST, [WORST, BEST], model.predict(states), pd.DataFrame([WORST, BEST])):
        assert model.predict(states, rule="keep", usual=usual).tolist() == [BEST, (100, "high")]
    q = model.posterior(states)
    assert q.contrast((500.0, "High"), WORST).mean == pytest.approx(3, abs=0.15)
    only_worst = pd.DataFrame({action: [action == WORST] * 2 for action in reversed(model.actions_)})
    assert q.restrict(only_worst).recommend().tolist() == [WORST, WORST]
    assert q.summary()["action"].tolist() == 2 * list(model.actions_)
    assert model.summary(read(frame))[f"share {BEST}"].item() == np.mean(frame.x <= 1)
    with pytest.raises(nq.DataError, match="no action"):
        q.contrast((500, "none"), WORST)


def test_exports_and_plots_name_combinations(model, frame):
    data, exported = read(frame), model.posterior([[0.0, 0.0]]).to_arviz()
    assert exported.posterior["Q"].sel(action=str(BEST)).mean() == pytest.approx(3, abs=0.1)
    assert len(arviz.summary(exported, kind="stats")) == 6
    assert len(arviz.summary(model.to_arviz(), var_names="shared", kind="stats")) == 18
    assert str(BEST) in nq.plots.contrast(model, data, "x", BEST, WORST).get_ylabel()
    legend = nq.plots.policy(model, data, "x", "z", rule="keep", usual=WORST).get_legend()
    assert f" {BEST}" in [text.get_text() for text in legend.get_texts()]


def test_shap_takes_combinations(model, frame):
    explanation = nq.explanation.Explanation(
        dict.fromkeys(nq.explanation.PARTS, np.arange(12.0).reshape(1, 2, 6)),
        {},
        frame[["x", "z"]][:1],
        np.array(["all"]),
        model.posterior([[0, 0]]).actions,
    )
    assert explanation.importance(BEST, WORST)["Q"].tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore::nested_q.EvaluationWarning")
def test_a_policy_over_combinations_is_evaluated(model, frame):
    seen = frame.query("x < 1 and (fluid > 0 or pressor == 'low')")
    policy = nq.ope.Policy(model, "keep", usual=WORST)
    table = nq.ope.evaluate(read(seen), policy, np.full(len(seen), 0.2), estimators=["wis"])
    assert table["value"].item() == pytest.approx(seen.query("fluid == 500 and pressor == 'high'").r.mean())


@pytest.mark.parametrize("out", ["q.csv", "q.parquet"])
def test_the_command_line_takes_combinations(frame, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    frame.assign(**{"dose, mg": frame.fluid}).to_csv("t.csv", index=False)

    def run(command, *more):
        result = CliRunner().invoke(main, [*command.split(), *more])
        assert result.exit_code == 0, result.output

    fit = (
        "fit t.csv --episode id --time t --state x --reward r --terminal end --approximator linear --draws 10"
    )
    run(f"{fit} --out one.nq --action", "dose, mg")
    assert nq.load("one.nq").actions_ == (0, 100, 500)
    run(f"{fit} --out m.nq --action fluid,pressor --forbid 500.0,high x > 1")
    run(f"predict m.nq t.csv --rule keep --usual 0,low --out {out}")
    chosen = (pd.read_csv if out == "q.csv" else pd.read_parquet)(out).query("recommended")
    assert chosen["action"].tolist() == np.where(frame.x > 1, "100,high", "500,high").tolist()
    assert chosen["action_fluid"].tolist() == np.where(frame.x > 1, 100, 500).tolist()
