"""Fits with several group columns or exchangeable levels, and Q for groups that were never logged."""

import numpy as np
import pandas as pd
import pytest
from factor_examples import Ridge, clinics, crossed, shaped_process
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import QUICK, ROOT, trial, trial_table

import nested_q as nq
from nested_q._fqi.unlogged import new_level_weights
from nested_q.approximators import HierarchicalLinear, RandomForest
from nested_q.model._estimator import fitted

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.NearTieWarning")
AT = [[-1.0], [0.5]]


@pytest.fixture(scope="module")
def model():
    return nq.NFQI(Ridge(), gamma=0.5, draws=400).fit(crossed())


def one_step(groups, rewards, **options):
    zero = np.zeros(len(groups))
    arrays = {"states": zero, "actions": zero, "next_states": zero, "terminals": zero == 0}
    return nq.Transitions.from_arrays(**arrays, rewards=rewards, groups=groups, **options)


@pytest.mark.parametrize("scheme", ["joint", "two-stage"])
@pytest.mark.parametrize("background", [None, "typical", ["renal", "C"]])
def test_every_combination_matches_dynamic_programming(scheme, background):
    arrays, truth = shaped_process(gamma=0.6)
    data = nq.Transitions.from_arrays(**arrays, background=background)
    model = nq.NFQI(Ridge(noise=0), gamma=0.6, scheme=scheme, tol=1e-5, draws=2).fit(data)
    # Two stages leave the backgrounds' combination at the pooled fit, which is not its Q*.
    if scheme == "two-stage" and background == ["renal", "C"]:
        pooled = nq.NFQI(Ridge(noise=0), gamma=0.6, scheme="pooled", tol=1e-5, draws=2).fit(data)
        truth = {("renal", "C"): pooled.posterior([0, 1, 2], ("renal", "C")).mean}
    assert ("renal", "C") not in model.groups_
    for group, q in truth.items():
        assert_allclose(model.posterior([0, 1, 2], group).mean, q, atol=1e-3)


def test_groups_are_given_in_any_form(model):
    frame = pd.DataFrame({"site": ["C", "a"], "kidney": ["renal", "typical"], "level": [-1.0, 0.5]})
    labels = [("renal", "C"), ("typical", "A")]
    expected = np.stack(
        [model.posterior(x, label).draws[:, 0] for x, label in zip(AT, labels, strict=True)], 1
    )
    for arguments in [
        (frame,),
        (AT, labels),
        (np.array(AT), np.array(labels)),
        (AT, frame[["site", "kidney"]]),
    ]:
        assert_allclose(model.posterior(*arguments).draws, expected)
    for site in ("C", ["C"]):
        assert_allclose(model.posterior(AT[:1], {"site": site, "kidney": "renal"}).draws, expected[:, :1])


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("renal", "tuple with a level of each of 'kidney', 'site'"),
        (["renal", "A"], "tuple with a level of each"),
        (("renal", "D"), "no group 'D'.*new_groups=True"),
        ([("renal", "A"), ("renal", "D")], "'site', row 1: 'D' is unknown.*new_groups=True"),
        ((None, "A"), "level of 'kidney' is missing"),
        ({"kidney": "renal"}, "group columns are 'kidney', 'site'"),
        (None, "Say which group"),
    ],
)
def test_an_unknown_group_is_refused(model, group, message):
    with pytest.raises(nq.DataError, match=message):
        model.predict(AT, group)


def test_the_difference_is_from_the_backgrounds_at_a_typical_level(model):
    def q(group):
        return model.posterior(AT, group, stage=1).draws

    assert_allclose(
        model.group_difference(AT, ("renal", "B"), stage=1).draws, q(("renal", "B")) - q(("typical", None))
    )
    renal = model.group_difference(AT, ("renal", None), stage=1)
    assert_allclose(renal.draws, q(("renal", "A")) - q(("typical", "A")), atol=1e-9)
    assert_allclose(renal.contrast("high", "low").mean, 1, atol=0.6)


def test_components_are_labelled_by_level(model):
    q = fitted(model).q
    assert q.phases[0][0].component_labels(q.grouping) == [
        "shared",
        "kidney=renal",
        "site=A",
        "site=B",
        "site=C",
    ]


def test_exchangeable_settings_forget_which_group_is_the_background():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(8), [40] + [4] * 7)
    rewards = rng.normal(size=8)[groups] + rng.normal(size=len(groups))
    models = [
        nq.NFQI(HierarchicalLinear(exchangeable=True), gamma=0).fit(
            one_step(groups, rewards, background=first)
        )
        for first in (None, 0, 5)
    ]
    q, *others = (model.posterior(np.zeros(8), range(8)).draws for model in models)
    for other in others:
        assert_allclose(other, q)
    assert_allclose(models[2].group_difference([0], 3).draws[:, 0], q[:, 3] - q[:, 5], atol=1e-12)


@pytest.mark.parametrize("name", QUICK)
def test_every_class_fits_exchangeable_levels(name):
    groups = np.repeat(np.arange(4), 40)
    rewards = groups + np.random.default_rng(0).normal(0, 0.3, len(groups))
    data = one_step(groups, rewards, subjects=groups)
    model = nq.NFQI(QUICK[name], gamma=0, draws=32).fit(data)
    assert_allclose(model.posterior(np.zeros(4), range(4)).mean[:, 0], range(4), atol=0.25)
    new = model.posterior([0], 9, new_groups=True)
    assert abs(new.mean.item() - 1.5) < 0.75 < new.draws.std()


@pytest.mark.parametrize("name", ["linear", "gp"])
def test_the_gaussian_classes_add_up_an_unlogged_combination(name):
    q = nq.NFQI(QUICK[name], gamma=0, draws=32).fit(crossed()).posterior(AT, ("renal", "C"))
    assert_allclose(q.mean, [[4, 1], [1, 1]], atol=0.35)


def test_new_levels_are_seeded_by_their_label(model):
    def terms(site):
        return model.group_difference(AT, ("typical", site), new_groups=True).draws

    both = model.group_difference(AT, [("typical", "E"), ("typical", "D")], new_groups=True).draws
    assert_allclose(both, np.stack([terms("E")[:, 0], terms(" d")[:, 1]], 1), atol=1e-12)
    assert_array_equal(terms(7), terms("7"))
    assert abs(stats.spearmanr(terms("D")[:, 0, 0], terms("E")[:, 0, 0]).statistic) < 0.2
    assert_array_equal(terms("A"), model.group_difference(AT, ("typical", "A")).draws)
    assert model.predict([[-3.0], [3.0]], ("renal", "D"), new_groups=True).tolist() == ["high", "low"]


def test_a_new_level_has_students_distribution():
    terms = np.array([0.3, -1.0, 2.0, 0.1, -0.6])
    draws = terms @ new_level_weights(5, 20_001, np.random.default_rng(0))
    assert stats.kstest(draws[::2], stats.t(5, scale=np.sqrt(np.mean(terms**2))).cdf).pvalue > 0.01


def test_intervals_cover_new_sites():
    covered = []
    for seed in range(1000, 1008):
        rng, sites = np.random.default_rng(seed), np.repeat(np.arange(15), 8)
        data = one_step(sites, 2 + rng.normal(0, 0.7, 15)[sites] + rng.normal(size=len(sites)))
        model = nq.NFQI(HierarchicalLinear(), gamma=0, draws=256).fit(data)
        ends = model.posterior([0], "new", new_groups=True).interval(0.9)
        covered.append(np.diff(stats.norm(2, 0.7).cdf([end.item() for end in ends])))
    assert 0.85 < np.mean(covered) < 0.98


def test_rules_and_imputation_reach_unlogged_groups():
    frame = clinics()
    data = crossed(frame, impute="median")
    model = nq.NFQI(Ridge(), gamma=0, forbid=[("high", ("kidney", "==", "renal"), ("site", "!=", "A"))]).fit(
        data
    )
    groups = [("renal", "A"), ("renal", "C"), ("renal", "D"), ("typical", "D")]
    assert model.predict(np.full(4, -3.0), groups, new_groups=True).tolist() == ["high", "low", "low", "high"]
    q = model.posterior([np.nan, frame.level.median()], ("renal", "C")).mean
    assert_allclose(q[0], q[1])


def test_subjects_are_perturbed_whole_unless_a_level_has_few():
    frame = clinics().query("kidney == 'typical' or site == 'A' or patient < 5")
    whole, by_row = (
        nq.NFQI(Ridge(), gamma=0, perturbation=unit).fit(crossed(frame)) for unit in ("episode", "row")
    )
    assert not np.allclose(*(model.posterior(AT, ("renal", "B")).draws for model in (whole, by_row)))
    with pytest.warns(nq.FitWarning, match="'kidney=renal' has too few episodes"):
        nq.NFQI(Ridge(), gamma=0).fit(crossed(frame.query("kidney == 'typical' or patient < 13")))


@pytest.mark.parametrize(
    ("settings", "roles", "message"),
    [
        ({"scheme": "transfer"}, {}, "starts from the background.*scheme='joint'"),
        (
            {"scheme": "background-first"},
            {"group": "site", "background": None},
            "Name a background for 'site'",
        ),
        ({"approximator": RandomForest()}, {}, "RandomForest takes one group column"),
        ({"dynamics": RandomForest()}, {}, "RandomForest takes one group column"),
    ],
)
def test_what_cannot_be_fitted_is_refused(settings, roles, message):
    with pytest.raises(ValueError, match=message):
        nq.NFQI(Ridge()).set_params(**settings).fit(crossed(**roles))


@pytest.mark.parametrize(
    ("scheme", "roles", "message"),
    [
        ("separate", {}, "shares nothing"),
        ("joint", {"scale_within_groups": "level"}, "scale of 'level' is unknown"),
        ("joint", {"group": None}, "seen only 'all'"),
    ],
)
def test_a_new_level_needs_a_prior(scheme, roles, message):
    data = crossed(**({"group": "site", "background": None} | roles))
    with pytest.raises(nq.DataError, match=message):
        nq.NFQI(Ridge(), gamma=0, scheme=scheme).fit(data).posterior(AT, "D", new_groups=True)


def test_a_file_answers_alike(model, tmp_path):
    model.save(tmp_path / "model.nq")
    loaded = nq.load(tmp_path / "model.nq", classes=[Ridge])
    groups = [("renal", "C"), ("typical", "D")]
    assert_array_equal(*(one.group_difference(AT, groups, new_groups=True).draws for one in (model, loaded)))


def test_a_file_remembers_whether_its_fit_kept_the_background(tmp_path):
    old = nq.load(ROOT / "tests/fixtures/version-1/linear.nq")
    fitted(old).settings["approximator"].set_params(exchangeable=True)
    new = nq.NFQI(HierarchicalLinear(exchangeable=True), gamma=0).fit(crossed(group="site", background="B"))
    for model, has_background in ((old, True), (new, False)):
        model.save(tmp_path / "model.nq")
        assert fitted(nq.load(tmp_path / "model.nq")).q.grouping.columns[0].has_background == has_background


def test_a_checkpoint_resumes(model, tmp_path):
    def interrupt(progress):
        if progress.iteration == 2:
            raise KeyboardInterrupt

    again, path = nq.NFQI(Ridge(), gamma=0.5, draws=400), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        again.fit(crossed(), callbacks=[interrupt], checkpoint=path)
    assert path.exists()
    again.fit(crossed(), checkpoint=path)
    assert_array_equal(*(one.posterior(AT, ("renal", "C")).draws for one in (model, again)))


def test_other_data_are_matched_by_column_name(model):
    frame = clinics(seed=1).replace({"site": {"B": "C"}})
    summaries = [
        model.summary(crossed(frame, group=names)) for names in (["kidney", "site"], ["site", "kidney"])
    ]
    pd.testing.assert_frame_equal(*summaries)
    first = frame.query("week == 0 and kidney == 'renal' and site == 'C'")
    expected = model.posterior(first).mean.max(1).mean()
    assert summaries[0].loc[("renal", "C"), "value"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("name", "group"), [*((name, "site") for name in QUICK), ("linear", ["kidney", "site"])]
)
@pytest.mark.parametrize("site", ["a", "z"])
def test_a_level_whose_only_row_is_cut_off_borrows_all(name, group, site):
    frame = trial_table()
    frame = pd.concat([frame, frame[:1].assign(patient="new", site=site, left=False)], ignore_index=True)
    data = trial(frame, state="level", group=group, background=None)
    model = nq.NFQI(QUICK[name], gamma=0.3, draws=16).fit(data)
    q = model.posterior(frame[-1:].assign(level=-1.0))
    assert q.contrast("high", "none").mean == pytest.approx(1.3, abs=1)
    with pytest.raises(nq.DataError, match="has no row that is terminal or has a next state"):
        model.set_params(scheme="separate").fit(data)
