"""python -m benchmarks.speed"""

import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import click
import torch

from nested_q._studies.resumable import run
from nested_q._utils.classes import APPROXIMATORS

from . import against_boosting, against_peers, scaling

_PARTS = ("start", "peers", "boosting", "scaling", "gpu")
_FIRST_SEED = 1000
_STARTS = {
    "import nested_q": [sys.executable, "-c", "import nested_q"],
    "nested-q --help": [Path(sys.executable).with_name("nested-q"), "--help"],
}


def _seconds(command: list) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


@click.command(context_settings={"show_default": True})
@click.option("--only", multiple=True, type=click.Choice(_PARTS), default=_PARTS)
@click.option("--seeds", default=5, help="Of the comparisons with peers.")
@click.option("--most-rows", default=1_000_000)
@click.option("--folder", type=Path, default="build/studies", help="Empty it after changing the code.")
def main(only: tuple[str, ...], seeds: int, most_rows: int, folder: Path) -> None:
    """Every measurement has a process of its own, and all cores. Run it again to resume."""
    click.echo(f"{torch.get_num_threads()} threads")
    if "start" in only:
        for name, command in _STARTS.items():
            click.echo(f"{name}: {sorted(_seconds(command) for _ in range(5))[2]:.2f} s")
    if "peers" in only:
        learners = against_peers.LEARNERS
        tasks = [{"learner": name, "seed": _FIRST_SEED + n} for n in range(seeds) for name in learners]
        results = run(against_peers.trial, tasks, folder / "peers.jsonl", 1)
        click.echo(against_peers.table(results).to_markdown())
    if "boosting" in only:
        tasks = [{"seed": seed} for seed in islice(against_boosting.seeds(_FIRST_SEED), seeds)]
        results = run(against_boosting.trial, tasks, folder / "boosting.jsonl", 1)
        click.echo(against_boosting.table(results).to_markdown())
    fits = [(most_rows // share, "cpu") for share in (100, 10, 1) if "scaling" in only]
    if "gpu" in only and torch.cuda.is_available():
        click.echo(torch.cuda.get_device_name())
        fits += [(most_rows, "cuda"), (most_rows, "cpu")]
    elif "gpu" in only:
        click.echo("No GPU was found, so none was measured.")
    if fits:
        tasks = [
            {"name": name, "rows": rows, "seed": _FIRST_SEED, "device": device}
            for rows, device in dict.fromkeys(fits)
            for name in APPROXIMATORS
        ]
        click.echo(
            scaling.table(run(scaling.trial, tasks, folder / "scaling.jsonl", 1)).to_markdown(index=False)
        )


if __name__ == "__main__":
    main()
