"""A whole analysis, on a two-stage trial whose answers are exact."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import expit
from support import trial, trial_table

import nested_q as nq
from benchmarks.trials import COLUMNS, Stages
from nested_q._analysis import _analyze
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main
from nested_q.comparison import _choice
from nested_q.transitions._arguments import arguments

HOSTILE = "<script>$x$&"
PROBLEMS = {"typical": Stages(((0.2, -0.8), (-0.2, 0.8))), HOSTILE: Stages(((0, 1), (0, -1)))}
CANDIDATES = {"flat": HierarchicalLinear(formula="1"), "linear": HierarchicalLinear()}
SETTINGS = {"gamma": 1, "horizon": 2, "candidates": CANDIDATES, "draws": 32, "folds": 2}
ONE = SETTINGS | {"candidates": {"linear": HierarchicalLinear()}}


@pytest.fixture(scope="module")
def log():
    logs = {name: problem.log(400, seed) for seed, (name, problem) in enumerate(PROBLEMS.items())}
    return pd.concat(logs, names=["group"]).reset_index("group").reset_index(drop=True)


@pytest.fixture(scope="module")
def data(log):
    roles = COLUMNS | {"episode": ["group", "episode"], "group": "group", "background": "typical"}
    return nq.Transitions.from_frame(log, state="x", **roles)


@pytest.fixture(scope="module")
def result(data):
    return nq.analyze(data, **SETTINGS)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def test_the_policy_and_the_rule_get_verdicts_that_hold_their_exact_gains(result):
    assert result.model.approximator.formula is None
    for model, verdict in ((result.model, result.verdict), (result.rule, result.rule_verdict)):
        for line in verdict.itertuples():
            problem = PROBLEMS[line.group]
            value = problem.solve(lambda x, stage, m=model, g=line.group: m.predict(x, g, stage=stage))[1]
            assert value > problem.solve()[1] - 0.06
            assert line.verdict == "better"
            assert abs(value - problem.solve(lambda *_: 0.5)[1] - line.gain) < line.upper - line.lower
    assert result.different_rules.table["verdict"].tolist() == ["different rules"]
    assert set(result.comparison.best.values()) == {"linear"}


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_the_defaults_find_the_optimum_and_estimate_its_exact_gain():
    problem = PROBLEMS["typical"]
    result = nq.analyze(nq.Transitions.from_frame(problem.log(700, 5, habit=0.5), state="x", **COLUMNS))
    value = problem.solve(lambda x, stage: result.model.predict(x, stage=stage))[1]
    usual, line = problem.solve(lambda x, _: expit(0.5 * x))[1], result.verdict.iloc[0]
    assert len(result.comparison.weights) == 5
    assert value > problem.solve()[1] - 0.05
    assert line["verdict"] == "better"
    # A 90% interval's whole width is 3.3 standard errors.
    assert abs(value - usual - line["gain"]) < line["upper"] - line["lower"] < value - usual


def test_the_page_answers_in_order_with_pictures_and_keeps_labels_as_text(result, tmp_path):
    result.report(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    sections = " ".join(page.tags).split("h2")[1:]
    assert len(sections) == 6
    assert all("img" in section for section in sections)
    assert "script" not in page.tags
    assert all(source.startswith("data:") for source in page.sources)
    assert f"{HOSTILE}: Better than usual care." in page.text
    assert "<script" not in result._repr_html_()


def test_the_stated_arguments_give_the_same_table():
    options = {"lags": {"outcome": "mean"}, "impute": "carry", "minimize": True, "missing": {"level": [-9]}}
    data = trial(table := trial_table(), **options)
    again = nq.Transitions.from_frame(table, **{k: v for k, v in arguments(data.schema).items() if v})
    assert again.schema == data.schema
    assert np.array_equal(again.rewards, data.rewards)


def test_each_choice_is_made_without_its_fold_and_a_killed_run_resumes(data, tmp_path, monkeypatch):
    seen = []

    def watched(models, part, found, without=(), **how):
        assert {*without} == {*data.subjects} - {*part.subjects}
        seen.append(set(part.episodes))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return _choice.stacked(models, part, found, without, **how)

    expected = nq.analyze(data, **ONE).verdict
    monkeypatch.setattr(_analyze, "stacked", watched)
    with pytest.raises(KeyboardInterrupt):
        nq.analyze(data, checkpoint=tmp_path / "work", **ONE)
    with pytest.raises(nq.ModelFileError, match="no checkpoint of these data"):
        nq.analyze(data, checkpoint=tmp_path / "work", **(ONE | {"gamma": 0.5}))
    pd.testing.assert_frame_equal(nq.analyze(data, checkpoint=tmp_path / "work", **ONE).verdict, expected)
    whole, first, _, second = seen
    assert first | second == whole
    assert not first & second
    assert not list(tmp_path.iterdir())


def test_a_table_that_is_too_small_gets_cannot_tell(tmp_path):
    with pytest.warns(nq.FitWarning, match="too few episodes"):
        result = nq.analyze(trial(trial_table(8)), candidates=CANDIDATES, draws=32)
    assert set(result.verdict["verdict"]) == {"cannot tell"}
    assert result.comparison is None
    result.report(tmp_path / "page.html")
    text = Page(tmp_path / "page.html").text
    assert "renal: Cannot tell." in text
    assert "too few episodes" in text
    assert "nan" not in text.split()


def test_a_large_table_is_compared_on_a_sample_that_keeps_the_small_group(monkeypatch):
    monkeypatch.setattr(_choice, "MOST_ROWS", 1200)
    data = trial(trial_table(400))
    kept = np.bincount(_choice.sample(data, 0).groups)
    assert kept[1] == np.sum(data.groups == 1)
    assert kept.sum() == pytest.approx(1200, rel=0.1)


def test_the_command_writes_the_page_the_model_and_the_rule(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log.assign(chance=0.5).to_csv("trial.csv", index=False)
    command = (
        "analyze trial.csv --episode group,episode --time stage --state x --action action --reward reward"
    )
    command += (
        " --terminal terminal --group group --background typical --horizon 2 --gamma 1 --folds 2 --jobs 1"
    )
    command += (
        " --approximator linear --propensity chance --report page.html --out model.nq --rule-out rule.nq"
    )
    done = CliRunner().invoke(main, command.split())
    assert done.exit_code == 0, done.output
    assert "typical: better" in done.stdout
    assert str(nq.load("rule.nq")) in done.stdout
    assert nq.load("model.nq").predict([-1, 1], "typical", stage=2).tolist() == [0, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "model.nq",
        "page.html",
        "rule.nq",
        "trial.csv",
    ]
