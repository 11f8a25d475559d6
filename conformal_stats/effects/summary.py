"""The summary of a study's treatment effects."""

from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.display.summary import Summary, Table, percent
from conformal_stats.effects.arms import POPULATIONS, Arms


def summarise(
    arms: Arms, formula: str, rho: float, divergence: Any, effects: pd.DataFrame, level: float
) -> Summary:
    odds, overlap, found = arms.cases.extras["odds"], {}, {}
    for arm, name in enumerate(POPULATIONS):
        rows = (arms.treated == arm) | (name == "all")
        part, width = effects[rows], (effects["upper"] - effects["lower"])[rows]
        found[name] = {
            "mean_effect": part["fit"].mean(),
            "median_width": np.median(width),
            "above_0": (part["lower"] > 0).mean(),
            "below_0": (part["upper"] < 0).mean(),
            "unbounded": np.isinf(width).mean(),
        }
        if name != "all":
            chances = odds[rows] / (1 + odds[rows])
            pools = [arms.weights(half, arm, POPULATIONS[1 - arm]) for half in (0, 1)]
            overlap[f"{name} ({arms.labels[arm]})"] = {
                "n": int(rows.sum()),
                "effective_size": sum(pool.effective_size for pool in pools),
                "least_propensity": chances.min(),
                "most_propensity": chances.max(),
            }
    call, dropped = arms.reader.call, len(arms.data) - len(arms.y)
    how = "logistic regression" if arms.propensity is None else str(arms.propensity)
    caveat = "" if arms.known else " That is approximate, since the propensity is estimated."
    premise = f"hidden confounding stays within {rho:g}" if rho else "no confounder is hidden"
    facts = {
        "Formula": formula,
        "Family": call.family.name
        + (f", with {call.learner!r}" if call.learner is not None else ""),
        "Treatment": str(arms.treatment),
        "Propensity": "known" if arms.known else f"estimated by {how}",
        "Rows": f"{len(arms.y):,}, cross-fitted in halves with seed {call.seed}"
        + (f" ({dropped:,} dropped for missing values)" if dropped else ""),
        "Radius": f"rho {rho:g} in {divergence if isinstance(divergence, str) else 'the given f'}",
        "Guarantee": f"If {premise}, a unit's interval holds its effect with probability "
        f"{percent(level)} or more.{caveat} It is an average over units, not over those "
        "picked for excluding 0.",
    }
    heading = f"Individual effects at {percent(level)} (the last three are shares of units)"
    tables = [
        Table("arms", "Arms", pd.DataFrame.from_dict(overlap, "index")),
        Table("effects", heading, pd.DataFrame.from_dict(found, "index")),
    ]
    return Summary("Treatment effects", [facts, *tables])
