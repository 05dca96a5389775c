"""python -m benchmarks.analysis STUDY [--beside COMMIT]"""

import os
import shutil
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import pandas as pd
from torch.overrides import TorchFunctionMode

import nested_q as nq

from . import opioid, trials
from .clinical_problems import PROBLEMS
from .processes import peak_gigabytes

_SEED = 1000


def _study(name: str) -> tuple[nq.Transitions, dict]:
    if name == "trial":
        log = trials.Stages(((0.2, 0.5), (0.0, -0.8))).log(150, _SEED)
        return nq.Transitions.from_frame(log, state=trials.Stages.STATE, **trials.COLUMNS), {"horizon": 2}
    if not name.isdigit():
        return opioid.transitions(pd.read_csv(name)), {"gamma": 0.9}
    problem = PROBLEMS["clusters"]
    log = problem.log(int(name) // 8, _SEED)  # An episode has about nine rows.
    chosen = log.groupby("episode").size().sample(frac=1, random_state=0).cumsum() <= int(name)
    return problem.transitions(log[log["episode"].map(chosen)], structured=True), {"gamma": problem.gamma}


class _TimeInTorch(TorchFunctionMode):
    seconds = 0.0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        self.seconds += time.perf_counter() - start
        return result


def _as_of(commit: str, name: str) -> None:
    """This benchmark, on that commit's package in the installed layout."""
    with TemporaryDirectory() as folder:
        packed = subprocess.check_output(["git", "archive", commit, "nested_q", "approximators", "envs"])
        subprocess.run(["tar", "-xC", folder], input=packed, check=True)
        for package in ("approximators", "envs"):
            shutil.move(Path(folder, package), Path(folder, "nested_q"))
        command = [sys.executable, "-P", "-m", "benchmarks.analysis", name]
        paths = os.pathsep.join([folder, str(Path(__file__).parents[1])])
        click.echo(f"At {commit}: ", nl=False)
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)


@click.command()
@click.argument("study")
@click.option("--beside", metavar="COMMIT", help="Also measure that commit, in a process of its own.")
@click.option("--jobs", default=1, help="With more than one, read the wall time.")
@click.option("--torch-share", is_flag=True, help="Also time the calls of torch, which slows them a little.")
def main(study: str, beside: str | None, jobs: int, torch_share: bool) -> None:
    """The time and peak memory of `analyze` with its page.

    STUDY is `trial`, with 150 patients in two stages; a number of rows of the clusters problem; or the path
    of the opioid table.
    """
    warnings.simplefilter("ignore")
    data, settings = _study(study)
    cpu, wall = time.process_time(), time.perf_counter()
    with TemporaryDirectory() as folder, _TimeInTorch() if torch_share else nullcontext() as timer:
        nq.analyze(data, device="cpu", n_jobs=jobs, **settings).report(Path(folder) / "page.html")
    click.echo(
        f"{len(data):,} rows: {time.process_time() - cpu:.0f} CPU-seconds, "
        f"{time.perf_counter() - wall:.0f} s in all, {peak_gigabytes():.1f} GB"
    )
    if timer:
        click.echo(f"{timer.seconds / (time.perf_counter() - wall):.0%} of the time is in torch")
    if beside:
        _as_of(beside, study)


if __name__ == "__main__":
    main()
