"""The arms of a study, the populations that they stand for, and the weights between the two."""

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask

CONTROL = 0
TREATED = 1
ARMS = (CONTROL, TREATED)
# The arm of a unit whose outcome has not been seen.
NEITHER = -1

EVERYONE = "all"
# An arm's own population is at its code.
POPULATIONS = ("control", "treated", EVERYONE)


def belongs(treated: Ints, population: str) -> Mask:
    """Mark the units of a population, given the arm of each."""
    if population == EVERYONE:
        return np.ones(len(treated), dtype=bool)
    return treated == POPULATIONS.index(population)


def density_ratios(odds: Floats, arm: int, population: str) -> Floats:
    """The density of a population over that of one arm, up to a constant."""
    if population == POPULATIONS[arm]:
        return np.ones(len(odds))
    against = odds_against(odds, arm)
    return 1 + against if population == EVERYONE else against


def ratio_slopes(odds: Floats, arm: int, population: str) -> Floats:
    """The derivative of `density_ratios` in the log odds of treatment."""
    if population == POPULATIONS[arm]:
        return np.zeros(len(odds))
    against = odds_against(odds, arm)
    return -against if arm == TREATED else against


def odds_against(odds: Floats, arm: int) -> Floats:
    """The odds of being in the other arm, from those of treatment."""
    return 1 / np.maximum(odds, 1e-200) if arm == TREATED else odds
