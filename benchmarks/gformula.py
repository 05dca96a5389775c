"""python -m benchmarks.gformula, where pygformula 1.1.6 is installed too."""

import contextlib
import io
import time
import warnings
from unittest.mock import patch

import click
import numpy as np
import pandas as pd
from scipy.special import expit

import nested_q as nq

_VISITS, _PATIENTS = 5, 5000
_REGIMES = {
    "never": lambda marker: 0 * marker,
    "always": lambda marker: 0 * marker + 1,
    "if high": lambda marker: 1 * (marker > 0.5),
}


def cohort(n: int, regime=None) -> pd.DataFrame:
    """A marker raises the risk and the chance of treatment, which lowers both it and the risk.

    The equations are those that the g-formula is given, so its models are right."""
    rng, tables = np.random.default_rng(0), []
    marker, is_followed = rng.normal(size=n), np.ones(n, bool)
    for visit in range(_VISITS):
        chances = rng.random((3, n))
        treated = 1.0 * (chances[0] < expit(marker)) if regime is None else 1.0 * regime(marker)
        is_lost = (chances[1] < expit(-3 + 0.5 * marker)) & (regime is None)
        dies = chances[2] < expit(-2.5 + 0.8 * marker - 0.5 * treated)
        columns = {
            "id": range(n),
            "t0": visit,
            "L": marker,
            "A": treated,
            "Y": np.where(is_lost, np.nan, dies),
        }
        tables.append(pd.DataFrame(columns)[is_followed])
        marker, is_followed = (
            0.7 * marker - 0.5 * treated + rng.normal(0.3, 0.7, n),
            is_followed & ~is_lost & ~dies,
        )
    return pd.concat(tables).sort_values(["id", "t0"], ignore_index=True)


def ours(log: pd.DataFrame) -> list[str]:
    # A patient who is lost leaves before that period's deaths.
    rows = log.assign(stop=log["t0"] + np.where(log["Y"].isna(), 0.5, 1), Y=log["Y"].fillna(0))
    outcome = nq.Survival("stop", "Y", _VISITS, risk=True)
    data = nq.Transitions.from_frame(rows, episode="id", time="t0", state="L", action="A", reward=outcome)
    verdicts = (
        nq.ope.assess(data, nq.Regime(lambda rows, rule=rule: 1.0 * rule(rows["L"]))).verdict
        for rule in _REGIMES.values()
    )
    return [
        f"{-one.value[0]:.3f} ({-one.value_upper[0]:.3f} to {-one.value_lower[0]:.3f})" for one in verdicts
    ]


def theirs(log: pd.DataFrame) -> list[str]:
    with patch("matplotlib.use"):  # Its import asks for a screen.
        from pygformula import ParametricGformula

    def intervention(rule):
        def set_treatment(new_df, pool, int_var, time_name, t):
            new_df.loc[new_df[time_name] == t, int_var] = rule(new_df["L"])

        return [set_treatment]

    interventions = {f"Intervention{n}_A": intervention(rule) for n, rule in enumerate(_REGIMES.values(), 1)}
    peer = ParametricGformula(
        obs_data=log,
        id="id",
        time_name="t0",
        outcome_name="Y",
        outcome_type="survival",
        ymodel="Y ~ L + A",
        covnames=["L", "A"],
        covtypes=["normal", "binary"],
        covmodels=["L ~ lag1_L + lag1_A", "A ~ L"],
        int_descript=list(_REGIMES),
        **interventions,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        peer.fit()
    table = peer.summary_dict["gformula_results"]
    return [f"{risk:.3f}" for risk in table.iloc[-3:, 3]]


@click.command()
def main() -> None:
    """The risk by the last visit under three regimes, and the CPU-seconds for all three."""
    warnings.simplefilter("ignore")
    log, columns = cohort(_PATIENTS), {}
    columns["truth"] = [f"{cohort(10**6, rule)['Y'].sum() / 10**6:.3f}" for rule in _REGIMES.values()] + [""]
    for name, estimate in (("nested-q, with 90% intervals", ours), ("pygformula, with none", theirs)):
        estimate(cohort(300))  # Imports are not timed.
        start = time.process_time()
        columns[name] = [*estimate(log), f"{time.process_time() - start:.1f}"]
    click.echo(pd.DataFrame(columns, [*_REGIMES, "seconds"]).to_markdown(disable_numparse=True))


if __name__ == "__main__":
    main()
