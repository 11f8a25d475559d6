"""Whether the propensity's weights make the two arms look alike."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.effects.arms import Arms
from conformal_stats.effects.populations import CONTROL, EVERYONE, TREATED, density_ratios
from conformal_stats.shift.balance import clear_gaps, moments
from conformal_stats.shift.variables import encode


class ArmBalance(NamedTuple):
    """A line for each number and level, and the variables that stay clearly `unbalanced`."""

    table: pd.DataFrame
    unbalanced: list[Any]


def check_balance(arms: Arms) -> ArmBalance:
    """Compare the arms' means, in units of the pooled standard deviation."""
    features = arms.propensity.features
    names = list(dict.fromkeys([*arms.design.predictors, *features.columns]))
    variables = encode(arms.reader, names, (arms.data, np.flatnonzero(arms.cases.complete)))
    plain = {}
    weighted = {}
    for arm in (CONTROL, TREATED):
        in_arm = arms.treated == arm
        values = variables.values[in_arm]
        plain[arm] = moments(values)
        weighted[arm] = moments(values, density_ratios(arms.odds[in_arm], arm, EVERYONE))
    pooled_sd = np.sqrt((plain[CONTROL].sd ** 2 + plain[TREATED].sd ** 2) / 2)
    # Rounding must not show as a difference in a column that is constant.
    unit = pooled_sd + 1e-9 * np.abs(plain[CONTROL].mean) + 1e-300
    columns = {
        "control_mean": plain[CONTROL].mean,
        "treated_mean": plain[TREATED].mean,
        "difference": (plain[TREATED].mean - plain[CONTROL].mean) / unit,
        "weighted_difference": (weighted[TREATED].mean - weighted[CONTROL].mean) / unit,
    }
    mean_gaps, sd_gaps = clear_gaps(weighted[TREATED], weighted[CONTROL])
    is_off = mean_gaps | (sd_gaps & variables.numeric)
    is_off &= pooled_sd > unit / 2
    unbalanced = [names[owner] for owner in np.unique(variables.owners[is_off])]
    return ArmBalance(pd.DataFrame(columns, variables.labels), unbalanced)
