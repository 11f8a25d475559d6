"""Plain refits, written from the definitions, against which the fast paths are tested."""

import math
import warnings
from fractions import Fraction

import numpy as np
import pandas as pd
import statsmodels.api as sm

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "binomial": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
KINDS = ("equal-tailed", "symmetric", "lower-bound", "upper-bound")


def simulate(family, n, seed, p=2):
    """Columns x0, x1, …, a group g, weights w, an exposure t, and a response y."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x")
    eta = 0.8 + 0.5 * data["x0"].to_numpy() - 0.3 * data[f"x{p - 1}"].to_numpy()
    mean = np.exp(eta)
    y = {
        "gaussian": lambda: eta + rng.normal(size=n),
        "poisson": lambda: rng.poisson(mean),
        "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(0.8 - eta))),
        "gamma": lambda: rng.gamma(4, mean / 4),
        "negative_binomial": lambda: rng.negative_binomial(2, 2 / (2 + mean)),
    }[family]()
    g = rng.choice(["a", "b"], n)
    return data.assign(g=g, w=rng.uniform(0.5, 2, n), t=rng.uniform(0.5, 2, n), y=y)


def words(result):
    """A result's text, whatever its line breaks."""
    return " ".join(repr(result).split())


def design(data, names=("x0", "x1")):
    return np.column_stack([np.ones(len(data)), data[list(names)].to_numpy(float)])


def independent_columns(x):
    kept = []
    for column in range(x.shape[1]):
        if np.linalg.matrix_rank(x[:, [*kept, column]]) > len(kept):
            kept.append(column)
    return kept


def coefficients(x, y, family, offset=None, weights=None):
    """A converged statsmodels fit, with 0 for aliased columns."""
    kept, beta = independent_columns(x), np.zeros(x.shape[1])
    with warnings.catch_warnings(action="ignore"):
        model = sm.GLM(y, x[:, kept], family, offset=offset, var_weights=weights)
        beta[kept] = model.fit(tol=1e-13, tol_criterion="params", maxiter=60).params
    return beta


def atoms(x, y, new_x, family, score, held_sets, offset=(0, 0), weights=(1, 1)):
    """Means, units and scores, for each new row and held-out row. Pairs are (old, new)."""
    n = len(y)
    old_offset, old_weights = np.broadcast_to(offset[0], n), np.broadcast_to(weights[0], n)
    means, units, scores = [], [], []

    def unit(mean, weight):
        if isinstance(family, sm.families.Poisson):
            mean = np.maximum(mean, min(x.shape[1] / (2 * len(rest)), 0.25))
        return np.sqrt(family.variance(mean) / weight) if score == "pearson" else np.ones(len(mean))

    for held in held_sets:
        rest = np.setdiff1d(np.arange(n), held)
        beta = coefficients(x[rest], y[rest], family, old_offset[rest], old_weights[rest])
        own = family.link.inverse(x[held] @ beta + old_offset[held])
        mean = family.link.inverse(new_x @ beta + offset[1])
        scores += list((y[held] - own) / unit(own, old_weights[held]))
        means += [mean] * len(held)
        units += [unit(mean, weights[1])] * len(held)
    return np.array(means).T, np.array(units).T, np.array(scores)


def order_statistic(matrix, k):
    padded = np.pad(np.sort(matrix), ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    return padded[:, k]


def bounds(means, units, scores, level, kind, support=(-np.inf, np.inf), discrete=False):
    m, alpha = len(scores), 1 - Fraction(str(level))
    k = math.floor(alpha * (m + 1) / (2 if kind == "equal-tailed" else 1))
    low, high = (-abs(scores), abs(scores)) if kind == "symmetric" else (scores, scores)
    lower = order_statistic(means + units * low, 0 if kind == "upper-bound" else k)
    upper = order_statistic(means + units * high, m + 1 - (0 if kind == "lower-bound" else k))
    if discrete:
        middle = median(means + units * scores, support)
        lower = np.minimum(np.ceil(lower - 1e-8), middle)
        upper = np.maximum(np.floor(upper + 1e-8), middle)
    return np.column_stack([lower, upper]).clip(*support)


def median(matrix, support):
    return np.floor(order_statistic(matrix, math.ceil(matrix.shape[1] / 2)) + 0.5 + 1e-8).clip(
        *support
    )


def envelope(matrix, y):
    """Q⁻, Q, Q⁺ and PV."""
    m, y = matrix.shape[1], np.asarray(y, float)[:, None]
    under, through = (matrix < y - 1e-8).sum(axis=1), (matrix <= y + 1e-8).sum(axis=1)
    q_minus, q_plus = (through + 1) / (m + 1), under / (m + 1)
    pv = np.minimum(1, 2 * np.minimum(q_minus, 1 - q_plus))
    return q_minus, (under + through) / (2 * m), q_plus, pv


def crps(matrix, y, masses=None):
    """E|A − y| − E|A − A′|/2."""
    masses = np.ones(matrix.shape[1]) if masses is None else masses
    p = masses / masses.sum()
    pairs = np.array([p @ np.abs(row[:, None] - row) @ p for row in matrix])
    return np.abs(matrix - np.asarray(y, float)[:, None]) @ p - pairs / 2


def ends(table):
    return table[["lower", "upper"]].to_numpy()


def weighted_bounds(means, units, scores, masses, own, level, kind):
    """The ends of the set of y at which Q⁻ and 1 − Q⁺ both exceed their tail."""
    tail = (1 - level) / (2 if kind == "equal-tailed" else 1)
    low, high = (-abs(scores), abs(scores)) if kind == "symmetric" else (scores, scores)
    masses = np.broadcast_to(masses, means.shape)
    own = np.broadcast_to(own, len(means))

    def inward(matrix):
        found = []
        for row, row_masses, row_own in zip(matrix, masses, own, strict=True):
            order = np.argsort(row)
            mass = row_own + np.append(0, row_masses[order].cumsum())
            found.append(np.append(-np.inf, row[order])[np.argmax(mass / mass[-1] > tail + 1e-11)])
        return np.array(found)

    lower = np.where(kind == "upper-bound", -np.inf, inward(means + units * low))
    upper = np.where(kind == "lower-bound", np.inf, -inward(-means - units * high))
    return np.column_stack([lower, upper])
