"""Time a fit of each class on the CPU and, where there is one, on the GPU."""

import platform
import time
import warnings

import click
import torch

import nested_q as nq
from nested_q._options import APPROXIMATORS

from .problems import NoiseColumns


@click.command()
@click.option(
    "--episodes",
    default=2000,
    show_default=True,
    help="Background episodes of 12 rows; a fifth as many are foreground.",
)
def main(episodes: int) -> None:
    warnings.simplefilter("ignore", nq.NearTieWarning)
    small = NoiseColumns((20, 10)).sample(0)
    data = NoiseColumns((episodes, episodes // 5)).sample(0)
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        devices["cuda"] = torch.cuda.get_device_name()
    click.echo(f"{len(data):,} rows, 10 state variables; {devices}")
    for name, kind in APPROXIMATORS.items():
        for device in devices:
            model = nq.NFQI(getattr(nq.approximators, kind)(), device=device)
            model.fit(small, callbacks=[lambda _: True])  # Loads libraries and kernels.
            start = time.perf_counter()
            model.fit(data)
            click.echo(
                f"{name:8}{device:6}{time.perf_counter() - start:8.1f} s{len(model.history_):6} iterations"
            )
    if "cuda" not in devices:
        click.echo("No GPU was found, so none was measured.")


if __name__ == "__main__":
    main()
