"""The three tests behind a verdict: of the covariates, of the model and of the errors."""

from dataclasses import dataclass, field

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.blocks import blocks
from conformal_stats.core.screening import SIZE, winsorised

# Under this many rows, the tests cannot be trusted.
FEWEST_ROWS = 20


@dataclass(frozen=True)
class Check:
    """A test's outcome; NaN if it could not be run. `moved` lists variables, or pairs of them."""

    statistic: float = np.nan
    pvalue: float = np.nan
    moved: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return bool(self.pvalue > SIZE)

    @property
    def failed(self) -> bool:
        return bool(self.pvalue <= SIZE)


def _chi2(statistic: float, df: int) -> Check:
    from scipy.special import chdtrc

    return Check(float(statistic), float(chdtrc(df, statistic)) if df else 1.0)


def _quadratic(
    vector: Floats, covariance: Floats, scale: Floats | None = None
) -> tuple[float, int]:
    """vᵀ C⁻ v and the rank of C, ignoring directions that are tiny beside `scale`."""
    scale = np.sqrt(covariance.diagonal()) + 1e-300 if scale is None else scale
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    kept = values > 1e-9
    return float(np.sum(((vector / scale) @ vectors[:, kept]) ** 2 / values[kept])), int(kept.sum())


def check_covariates(values: Floats, fitted: int, owners: Ints, numeric: Mask) -> Check:
    """Compare the first `fitted` rows with the rest, in means, squares and products.

    `owners` says which variable each column codes. The statistic is the largest |z|.
    """
    from scipy.special import stdtr

    sizes = np.array([fitted, len(values) - fitted])
    if sizes.min() < FEWEST_ROWS or values.shape[1] == 0:
        return Check()
    # A leading 1 makes the means the first row of the products.
    columns = np.empty((len(values), values.shape[1] + 1), order="F")
    columns[:, 0] = 1.0
    winsorised(values, numeric, out=columns[:, 1:])
    parts = columns[:fitted], columns[fitted:]
    first = np.array([part.T @ part / len(part) for part in parts])
    columns **= 2
    second = np.array([part.T @ part / len(part) for part in parts])
    pooled_first, pooled_second = (np.tensordot(sizes / sizes.sum(), m, 1) for m in (first, second))
    # Each variance errs on one side for skewed features, so the larger is safe on both.
    variance = np.maximum(
        (pooled_second - pooled_first**2) * (1 / sizes).sum(),
        np.tensordot(1 / (sizes - 1), second - first**2, 1),
    )
    gaps = first[1] - first[0]
    z = np.abs(gaps) / np.sqrt(np.maximum(variance, 1e-20))

    each = np.arange(1, len(z))
    left, right = np.nonzero(owners[:, None] < owners)
    kinds = [(0 * each, each), (each[numeric], each[numeric]), (left + 1, right + 1)]
    kinds = [kind for kind in kinds if len(kind[0])]
    # Many small shifts in the means add up, which only a joint test sees.
    covariance = pooled_first[np.ix_(each[numeric], each[numeric])] * (1 / sizes).sum()
    least = (len(kinds) + 1) * _chi2(*_quadratic(gaps[0, each[numeric]], covariance)).pvalue
    moved: dict[tuple[int, ...], None] = {}
    for rows, cols in kinds:
        pvalues = 2 * stdtr(sizes.min() - 1, -z[rows, cols]) * len(rows) * (len(kinds) + 1)
        least = min(least, pvalues.min())
        for row, col in zip(rows[pvalues <= SIZE], cols[pvalues <= SIZE], strict=True):
            names = tuple(sorted({int(owners[(row or col) - 1]), int(owners[col - 1])}))
            if len(names) == 1 or not any((name,) in moved for name in names):
                moved[names] = None
    if least <= SIZE and not moved:
        moved[(int(owners[z[0, 1:].argmax()]),)] = None
    return Check(float(max(z[kind].max() for kind in kinds)), float(min(least, 1.0)), list(moved))


def check_added_terms(z: Floats, added: Floats, pull: Floats, curvature: Floats) -> Check:
    """The robust score test of adding columns to a GLM with whitened design z."""
    weighted = z.T * curvature
    overlap = np.linalg.lstsq(weighted @ z, weighted @ added, 1e-14)[0]
    covariance = np.zeros((added.shape[1],) * 2)
    for block in blocks(*added.shape):
        terms = added[block] - z[block] @ overlap
        terms *= pull[block, None]
        covariance += terms.T @ terms
    # What is left of a column that the fit already spans is rounding error.
    scale = np.sqrt(np.mean(pull**2) * np.einsum("ij,ij->j", added, added)) + 1e-300
    return _chi2(*_quadratic(pull @ added - pull @ z @ overlap, covariance, scale))


def check_losses(errors: Floats, reference_errors: Floats) -> Check:
    """A one-sided paired test that held-out squared errors exceed the reference's."""
    from scipy.special import ndtr

    excess = errors**2 - reference_errors**2
    noise = excess.std() / np.sqrt(len(excess)) + 1e-9 * np.mean(errors**2) + 1e-300
    return Check(float(excess.mean() / noise), float(ndtr(-excess.mean() / noise)))


def check_spread(errors: Floats, values: Floats, numeric: Mask) -> Check:
    """Koenker's studentised Breusch–Pagan test, on the variables and their squares."""
    features = np.empty((len(values), len(numeric) + numeric.sum()), order="F")
    plain, squares = np.hsplit(features, [len(numeric)])
    np.square(winsorised(values, numeric, out=plain)[:, numeric], out=squares)
    squares -= squares.mean(axis=0)
    sizes = errors**2 - np.mean(errors**2)
    return _chi2(*_quadratic(sizes @ features, features.T @ features * sizes.var()))


def verdict(checks: dict[str, Check], discrete: bool, reference_given: bool) -> str:
    if np.isnan(checks["covariates"].pvalue):
        return "undetermined"
    if checks["covariates"].passed:
        return "no shift detected"
    if checks["model"].failed or checks["errors"].failed or discrete:
        return "unprotected"
    trusted = reference_given and checks["model"].passed and checks["errors"].passed
    return "right model" if trusted else "undetermined"
