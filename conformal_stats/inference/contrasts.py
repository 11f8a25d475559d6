"""A family of contrasts: its weights, and the law of its largest |t|."""

import math
from collections.abc import Hashable, Mapping
from functools import lru_cache
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, row_lengths
from conformal_stats.blocks import blocks
from conformal_stats.core.linalg.basis import find_basis
from conformal_stats.errors import ConformalError, check_choice, did_you_mean, listing

# --------------------------------------------------------------------------------------------------
# The weights of each kind of contrast.

_MOST_PAIRS = 50_000


def contrasts_of(kind: Any, compared: dict[Hashable, pd.Index], sign: str) -> tuple[list[Any], Any]:
    """The names of the contrasts, and their weights as a sparse matrix."""
    from scipy import sparse

    cells = list(product(*compared.values()))
    if len(cells) < 2:
        raise ConformalError('Contrasts need two or more values to compare, as in {"x": [1, 2]}.')
    if isinstance(kind, Mapping) and kind:
        keys = [cell if len(cell) > 1 else cell[0] for cell in cells]
        lines = [_own_weights(name, weights, keys) for name, weights in kind.items()]
        return list(kind), sparse.csr_array(np.array(lines))
    if check_choice("kind", kind, ("pairwise", "reference", "consecutive")) != "pairwise":
        later = np.arange(1, len(cells))
        earlier = later - 1 if kind == "consecutive" else 0 * later
    elif math.comb(len(cells), 2) <= _MOST_PAIRS:
        earlier, later = np.triu_indices(len(cells), 1)
    else:
        raise ConformalError(
            f"{len(cells):,} values have more pairs than the limit of {_MOST_PAIRS:,}. "
            'Use kind="reference", or name fewer values.'
        )
    texts = [":".join(map(_as_text, cell)) for cell in cells]
    names = [f"{texts[b]} {sign} {texts[a]}" for a, b in zip(earlier, later, strict=True)]
    each = sparse.eye_array(len(cells), format="csr")
    return names, each[later] - each[earlier]


def _as_text(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def _own_weights(name: Hashable, weights: Any, keys: list[Any]) -> Floats:
    """Weights in the order of the levels, from a list or from a dict by level."""
    if isinstance(weights, pd.Series) and not isinstance(weights.index, pd.RangeIndex):
        weights = weights.to_dict()
    if isinstance(weights, Mapping):
        for level in weights.keys() - set(keys):
            raise ConformalError(
                f"The contrast {name!r} has {level!r}, which is not among the levels "
                f"{listing(keys, most=10)}.{did_you_mean(level, keys)}"
            )
        weights = [weights.get(key, 0) for key in keys]
    weights = list(weights) if pd.api.types.is_list_like(weights) else [weights]
    if len(weights) != len(keys):
        raise ConformalError(
            f"The contrast {name!r} needs {len(keys)} weights, for {listing(keys, most=10)}, and "
            f"has {len(weights)}."
        )
    if not all(isinstance(each, Real) and math.isfinite(each) for each in weights):
        raise ConformalError(f"The weights of the contrast {name!r} must be finite numbers.")
    return np.array(weights, float)


# --------------------------------------------------------------------------------------------------
# The law of the largest |t| of several lines.
#
# References
# ----------
# Hothorn, Bretz and Westfall (2008), "Simultaneous inference in general parametric models",
# Biometrical Journal 50.
# Genz and Bretz (2009), "Computation of multivariate normal and t probabilities", Springer.

_DIRECTIONS = 2**13
_BINS = 400
# With more lines or dimensions than these, Šidák's bound stands in.
MOST_JOINT_LINES = 2000
_MOST_DIMENSIONS = 100


class LargestT:
    """The chance that any of some t statistics lies beyond ±t. Their covariance is root @ root.T.

    In d dimensions the statistics are r · (a · u), for each line's unit vector a, a uniform
    direction u, and a radius r whose r² / d has an F law. The radius is integrated exactly, and
    the direction over fixed points, so that no seed is involved. Without a `root`, the chance is
    Šidák's bound for `count` lines.
    """

    def __init__(self, count: int, root: Floats | None) -> None:
        self.count = count
        self._dimensions = 0
        if root is None or count < 2:
            return
        lines = root / row_lengths(root)[:, None]
        basis = find_basis(lines.T)
        if basis.rank > _MOST_DIMENSIONS:
            return
        self._dimensions = basis.rank
        # Axes that follow the lines in their order do not depend on how the design is coded.
        loadings = lines @ basis.whiten(lines.T) / np.sqrt(lines.shape[1])
        loadings *= _BINS * np.sign(loadings[basis.kept].diagonal())
        directions = _directions(self._dimensions)
        # The sizes |a · u| are tallied, for the largest line and for all.
        self._tallies = np.zeros((_BINS + 1, 2))
        for block in blocks(len(directions), count):
            places = (np.abs(loadings @ directions[block].T) + 0.5).astype(np.intp)
            self._tallies[:, 0] += np.bincount(places.max(axis=0), minlength=_BINS + 1)
            self._tallies[:, 1] += np.bincount(places.ravel(), minlength=_BINS + 1) / count

    def pvalues(self, t: Floats, df: Floats) -> Floats:
        from scipy.special import stdtr

        single = 2 * stdtr(df, -np.abs(t))
        if self._dimensions:
            return np.minimum(single * self._multiples(t, df), 1.0)
        with np.errstate(divide="ignore"):
            return -np.expm1(self.count * np.log1p(-single))

    def critical_values(self, alpha: float, df: Floats) -> Floats:
        """The t at which the chance is α."""
        from scipy.special import stdtrit

        df, places = np.unique(df, return_inverse=True)
        values = -stdtrit(df, np.expm1(np.log1p(-alpha) / max(self.count, 1)) / -2)
        # The multiple changes far more slowly than the chance does, so this settles quickly.
        for _ in range(100 if self._dimensions else 0):
            before = values
            values = -stdtrit(df, alpha / 2 / self._multiples(values, df))
            if not (np.abs(values - before) > 1e-6).any():
                break
        return values[places]

    def _multiples(self, t: Floats, df: Floats) -> Floats:
        """The chance for the largest line, over that for one.

        Both are taken from the same points, so that most of their error cancels.
        """
        from scipy.special import chdtrc, fdtrc

        used = np.flatnonzero(self._tallies[:, 1])
        squares = (t[:, None] * _BINS / np.maximum(used, 0.25)) ** 2
        if np.isinf(df).all():
            tails = chdtrc(self._dimensions, squares)
        else:
            tails = fdtrc(
                self._dimensions, np.minimum(df, 1e7)[:, None], squares / self._dimensions
            )
        largest, each = (tails @ self._tallies[used]).T
        return np.divide(largest, each, out=np.full(len(t), float(self.count)), where=each > 0)


@lru_cache(maxsize=8)
def _directions(dimensions: int) -> Floats:
    """Points that are spread evenly over the unit sphere."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    cube = qmc.Sobol(dimensions, scramble=False).random(_DIRECTIONS) + 0.5 / _DIRECTIONS
    normals = ndtri(cube)
    return normals / row_lengths(normals)[:, None]
