import signal
import subprocess
import sys

import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import QUICK, trial, trial_table

import nested_q as nq
from nested_q.model import _checkpoint

FRAME = trial_table()
SETTINGS = {name: {"approximator": approximator} for name, approximator in QUICK.items()}
SETTINGS["two-stage"] = SETTINGS["linear"] | {"scheme": "two-stage", "pessimism": 0.5}
SETTINGS["dynamics"] = SETTINGS["linear"] | {"dynamics": QUICK["linear"]}


def interrupt_after(iterations):
    seen = []

    def callback(step):
        seen.append(step)
        if len(seen) > iterations:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("name", SETTINGS)
def test_a_fit_resumes_to_the_same_result(name, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "_INTERVAL", 0)
    monkeypatch.setattr(_checkpoint, "_WORK_PER_WRITE", 0)
    whole, resumed = (nq.NFQI(**SETTINGS[name], gamma=0.6, draws=8) for _ in range(2))
    total, path, later = len(whole.fit(trial()).history_), tmp_path / "fit.checkpoint", []
    for iterations in (2, total - 4):
        with pytest.raises(KeyboardInterrupt):
            resumed.fit(trial(), checkpoint=path, callbacks=[interrupt_after(iterations)])
    resumed.fit(trial(), checkpoint=path, callbacks=[later.append])
    assert (len(later), path.exists()) == (2, False)
    assert_array_equal(resumed.posterior(FRAME).draws, whole.posterior(FRAME).draws)
    pd.testing.assert_frame_equal(resumed.history_, whole.history_)


def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path):
    model, path = nq.NFQI(QUICK["linear"], gamma=0.6, draws=8), tmp_path / "fit.checkpoint"
    with pytest.raises(KeyboardInterrupt):
        model.fit(trial(), checkpoint=path, callbacks=[interrupt_after(2)])
    saved = path.read_bytes()
    for content, gamma, frame in (
        (saved, 0.5, FRAME),
        (saved, 0.6, FRAME.assign(outcome=FRAME["outcome"] + 1)),
        (saved[:-9], 0.6, FRAME),
        (b"someone's notes", 0.6, FRAME),
    ):
        path.write_bytes(content)
        with pytest.raises(nq.ModelFileError, match="Cannot resume"):
            model.set_params(gamma=gamma).fit(trial(frame), checkpoint=path)
        assert path.read_bytes() == content


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("sent", ["SIGINT", "SIGKILL"])
def test_a_signal_in_the_middle_of_a_write_keeps_the_old_file(sent, tmp_path):
    (path := tmp_path / "q.csv").write_text("old")
    program = f"""
import signal
from nested_q._utils.files import replacing
signal.signal(signal.SIGINT, signal.default_int_handler)
with replacing({str(path)!r}) as stream:
    stream.write(bytes(10**6))
    signal.raise_signal(signal.{sent})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (result.returncode, path.read_text()) == (-getattr(signal, sent), "old")
