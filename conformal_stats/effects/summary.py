"""The summary of a study's treatment effects."""

from fractions import Fraction

import numpy as np
import pandas as pd

from conformal_stats.core.rules.robust import Ball
from conformal_stats.display.numbers import percent
from conformal_stats.display.summary import Block, Summary, Table
from conformal_stats.effects.arms import Arms
from conformal_stats.effects.average import average_effects
from conformal_stats.effects.balance import check_balance
from conformal_stats.effects.individual import Intervals
from conformal_stats.effects.populations import ARMS, POPULATIONS, belongs
from conformal_stats.effects.propensity import HALVES
from conformal_stats.errors import listing


def summarise(arms: Arms, effects: Intervals, formula: str, ball: Ball, alpha: Fraction) -> Summary:
    """Report the mean effects, the individual `effects` of the study's units, and the overlap."""
    level = percent(float(1 - alpha))
    facts = {
        "Formula": formula,
        "Family": _family(arms),
        "Treatment": str(arms.treatment),
        "Propensity": arms.propensity.describe(),
        "Rows": _rows(arms),
        "Radius": ball.describe(),
        "Guarantee": _guarantee(arms, ball.rho, level),
    }
    average = f"Mean effects, with {level} confidence limits, if no confounder is hidden"
    individual = f"Individual effects at {level} (the last three are shares of units)"
    blocks: list[Block] = [
        facts,
        Table("average", average, average_effects(arms, alpha)),
        Table("effects", individual, _individual(arms, effects)),
        Table("arms", "Arms", _overlap(arms)),
        *_balance(arms),
    ]
    return Summary("Treatment effects", blocks)


def _family(arms: Arms) -> str:
    call = arms.call
    if call.learner is None:
        return call.family.name
    return f"{call.family.name}, with {call.learner!r}"


def _rows(arms: Arms) -> str:
    text = f"{len(arms.y):,}, cross-fitted in halves with seed {arms.call.seed}"
    dropped = len(arms.data) - len(arms.y)
    if dropped:
        text += f" ({dropped:,} dropped for missing values)"
    return text


def _guarantee(arms: Arms, rho: float, level: str) -> str:
    premise = f"hidden confounding stays within {rho:g}" if rho else "no confounder is hidden"
    text = f"If {premise}, a unit's interval holds its effect with probability {level} or more."
    if not arms.propensity.is_known:
        text += " That is approximate, since the propensity is estimated."
    return f"{text} It is an average over units, not over those picked for excluding 0."


def _individual(arms: Arms, effects: Intervals) -> pd.DataFrame:
    widths = effects.upper - effects.lower
    lines = {}
    for population in POPULATIONS:
        units = belongs(arms.treated, population)
        lines[population] = {
            "mean_effect": effects.fit[units].mean(),
            "median_width": np.median(widths[units]),
            "above_0": np.mean(effects.lower[units] > 0),
            "below_0": np.mean(effects.upper[units] < 0),
            "unbounded": np.isinf(widths[units]).mean(),
        }
    return pd.DataFrame.from_dict(lines, "index")


def _overlap(arms: Arms) -> pd.DataFrame:
    lines = {}
    for arm in ARMS:
        odds = arms.odds[arms.treated == arm]
        chances = odds / (1 + odds)
        other_arm = POPULATIONS[1 - arm]
        sizes = [arms.weights(half, arm, other_arm).effective_size for half in HALVES]
        lines[f"{POPULATIONS[arm]} ({arms.labels[arm]})"] = {
            "n": len(odds),
            "effective_size": sum(sizes),
            "least_propensity": chances.min(),
            "most_propensity": chances.max(),
        }
    return pd.DataFrame.from_dict(lines, "index")


def _balance(arms: Arms) -> list[Block]:
    balance = check_balance(arms)
    if balance.table.empty:
        return []
    heading = "Balance (differences are in standard deviations, and 0 is ideal)"
    blocks: list[Block] = [Table("balance", heading, balance.table)]
    if balance.unbalanced:
        blocks.append(
            f"After weighting, the arms still differ clearly in {listing(balance.unbalanced)}, so "
            "the propensity is wrong or the arms barely overlap. Try a `propensity` formula with "
            "curves or interactions, or leave out the units that have no counterpart."
        )
    return blocks
