import io
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_approximation import RBFSampler
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, SplineTransformer
from support import QUICK, ROOT, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

FRAME = trial_table()


@pytest.fixture(scope="module")
def model():
    return nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=8).fit(trial())


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.nq")
    return tmp_path / "model.nq"


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


def test_every_class_predicts_the_same_in_a_new_process(tmp_path):
    FRAME.to_pickle(tmp_path / "frame.pickle")
    expected = {}
    for name, approximator in QUICK.items():
        model = nq.NFQI(approximator, gamma=0.5, draws=8, scheme="two-stage", q_range=(-5, 5)).fit(trial())
        model.save(tmp_path / f"{name}.nq")
        expected[name] = model.posterior(FRAME).draws
    program = (
        "import numpy as np, pandas as pd, nested_q as nq; frame = pd.read_pickle('frame.pickle')\n"
        f"np.savez('draws', **{{n: nq.load(n + '.nq').posterior(frame).draws for n in {list(QUICK)}}})"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    for name, draws in np.load(tmp_path / "draws.npz").items():
        assert_allclose(draws, expected.pop(name), atol=1e-10)
    assert not expected


def test_settings_labels_and_history_survive(model, saved):
    loaded = nq.load(saved, device="auto")
    assert repr(loaded) == repr(model)
    assert (loaded.actions_, loaded.groups_, loaded.converged_) == (model.actions_, model.groups_, True)
    pd.testing.assert_frame_equal(loaded.history_, model.history_)
    loaded.save(saved.with_name("again.nq"))
    assert saved.with_name("again.nq").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    "basis",
    [
        SplineTransformer(knots="quantile"),
        make_pipeline(PolynomialFeatures((1, 2)), RBFSampler(n_components=9)),
    ],
)
def test_a_basis_is_rebuilt_without_pickle(basis, tmp_path):
    model = nq.NFQI(HierarchicalLinear(basis), gamma=0.5, draws=8).fit(trial())
    model.save(tmp_path / "m.nq")
    assert_array_equal(nq.load(tmp_path / "m.nq").posterior(FRAME).draws, model.posterior(FRAME).draws)


def test_a_setting_that_is_code_is_refused(tmp_path):
    model = nq.NFQI(HierarchicalLinear(FunctionTransformer(np.tanh)), gamma=0).fit(trial())
    with pytest.raises(nq.ModelFileError, match="holds no code"):
        model.save(tmp_path / "m.nq")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(model, saved, monkeypatch):
    def fail(*_, **__):
        raise OSError("disk full")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        model.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_newer_file_says_so(saved):
    rewrite(saved, "manifest.json", lambda text: json.dumps(json.loads(text) | {"version": 99}))
    with pytest.raises(nq.ModelFileError, match=r"version 99, newer.*Upgrade"):
        nq.load(saved)


def test_damage_is_an_error_or_harmless(model, saved):
    whole, rng, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for position in rng.integers(len(whole), size=150):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.integers(8)
        for content in (whole[:position], flipped):
            saved.write_bytes(content)
            try:
                loaded = nq.load(saved)
            except nq.ModelFileError:
                refused += 1
            else:
                assert_array_equal(loaded.posterior(FRAME).draws, model.posterior(FRAME).draws)
    assert refused > 250


@pytest.mark.parametrize("name", QUICK)
def test_files_of_format_version_1_predict_what_they_did(name):
    folder = ROOT / "tests" / "fixtures" / "version-1"
    expected = pd.read_csv(folder / "expected.csv").query("model == @name")
    found = nq.load(folder / f"{name}.nq").posterior(expected)
    assert_allclose(np.c_[found.mean, found.sd], expected.filter(regex="^(mean|sd) "), atol=1e-5)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/version-[23]/*.nq")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_files_of_later_formats_predict_what_they_did(path):
    expected, model = pd.read_csv(path.with_suffix(".csv")), nq.load(path)
    found = model.posterior(expected)
    assert_allclose(np.c_[found.mean, found.sd], expected.filter(regex="^(mean|sd) "), atol=1e-4)
    assert [str(action) for action in model.predict(expected)] == expected["recommended"].tolist()


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_linear_model_that_is_saved_again_keeps_its_parameters(version, tmp_path):
    old = nq.load(ROOT / f"tests/fixtures/version-{version}/linear.nq")
    old.save(tmp_path / "model.nq")
    before, after = (one.to_arviz().posterior for one in (old, nq.load(tmp_path / "model.nq")))
    assert before.equals(after)


@pytest.mark.parametrize("name", QUICK)
def test_damage_behind_a_sound_checksum_is_refused_or_gives_a_model_that_works(name, tmp_path):
    rng, refused = np.random.default_rng(0), 0
    with zipfile.ZipFile(ROOT / "tests" / "fixtures" / "version-1" / f"{name}.nq") as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    damages = [
        {"manifest.json": json.dumps(manifest | {key: value})}
        for key in manifest
        for value in (None, -1, 10**12, "x", [[]])
    ]
    for member, content in members.items():
        other = list(members.values())[rng.integers(len(members))]
        damages += [{member: new} for new in (b"", content[:-3], content.replace(b"(", b"(9", 1), other)]
    for damage in damages:
        with zipfile.ZipFile(tmp_path / "m.nq", "w") as archive:
            for member, content in (members | damage).items():
                archive.writestr(member, content)
        try:
            loaded = nq.load(tmp_path / "m.nq")
        except nq.ModelFileError:
            refused += 1
        else:
            assert np.isfinite(loaded.posterior(FRAME[:3], "renal").mean).all(), damage
            assert len(loaded.history_)
    assert refused > 0.75 * len(damages)


def test_a_file_that_would_unpack_too_far_is_refused_unread(model, saved, monkeypatch):
    monkeypatch.setattr("nested_q.model._storage.MAX_UNPACKED", 10**6)
    with zipfile.ZipFile(saved, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding.npy", bytes(2 * 10**6))
    with pytest.raises(nq.ModelFileError, match="would unpack to"):
        nq.load(saved)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_loading_runs_no_code(saved, tmp_path):
    marker, buffer = tmp_path / "ran", io.BytesIO()
    np.save(buffer, np.array([Trap(marker)]), allow_pickle=True)
    rewrite(saved, "mean.npy", lambda _: buffer.getvalue())
    (tmp_path / "pickled.nq").write_bytes(pickle.dumps(Trap(marker)))
    for path in (saved, tmp_path / "pickled.nq"):
        with pytest.raises(nq.ModelFileError, match="damaged, or is not"):
            nq.load(path)
    assert not marker.exists()


def test_only_known_classes_are_built_and_must_predict_as_saved(saved):
    class Mine(HierarchicalLinear):
        def predict(self, inputs, component):
            return super().predict(inputs, component) + 1

    rewrite(saved, "manifest.json", lambda text: text.replace(b"HierarchicalLinear", b"Mine"))
    with pytest.raises(nq.ModelFileError, match=r"classes=\[Mine\]"):
        nq.load(saved)
    with pytest.raises(nq.ModelFileError, match="no longer predicts"):
        nq.load(saved, classes=[Mine])
