"""The simulation designs of the two source papers, as samplers for `coverage_study`.

`linear` and `poisson` are Examples 2 and 3 of Xie and Zheng (2022) at their published sizes.
`RobustShift` is the simulation of Ai and Ren (2024), and `confounded` serves `treatment_effects`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.data.frames import as_frame

__all__ = [
    "FORMULAS",
    "Design",
    "Linear",
    "Poisson",
    "RobustShift",
    "confounded",
    "linear",
    "poisson",
]

#: The true model and the three wrong ones of Xie and Zheng.
FORMULAS = ("y ~ z + w", "y ~ z", "y ~ I(z**2)", "y ~ 1")


@dataclass(frozen=True)
class Design(ABC):
    """A source population and a shifted one. Calling it with a Generator draws one replicate.

    Parameters
    ----------
    n, n_new : int
        The rows to fit, and the new rows in each of the scenarios "iid" and "shifted".

    Examples
    --------
    >>> data, scenarios = cs.designs.Linear(n=50, n_new=10)(np.random.default_rng(1))
    >>> data.shape, list(scenarios)
    ((50, 3), ['iid', 'shifted'])
    """

    n: int = 500
    n_new: int = 100

    def __call__(self, rng: np.random.Generator) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
        data = self.draw(self.n, rng)
        iid = self.draw(self.n_new, rng)
        shifted = self.draw(self.n_new, rng, shifted=True)
        return data, {"iid": iid, "shifted": shifted}

    def draw(self, n: int, seed: Any = None, shifted: bool = False) -> pd.DataFrame:
        """Draw rows with their responses.

        Parameters
        ----------
        n : int
        seed : int or Generator, optional
        shifted : bool, default False

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> list(cs.designs.poisson.draw(3, seed=1, shifted=True))
        ['z', 'w', 'y']
        """
        rng = np.random.default_rng(seed)
        columns = self._predictors(rng, n, shifted)
        columns["y"] = self._responses(rng, self._mean(columns), shifted)
        return pd.DataFrame(columns)

    def mean(self, rows: Any) -> Floats:
        """The true mean. It can serve as the `reference` of `fit.homeostasis`.

        Parameters
        ----------
        rows : DataFrame

        Returns
        -------
        ndarray

        Examples
        --------
        >>> cs.designs.linear.mean({"z": [1], "w": [1]})
        array([3.])
        """
        return np.asarray(self._mean(as_frame(rows, "rows")), dtype=float)

    def oracle(self, rows: Any) -> Any:
        """The true law of the response in the source population.

        Parameters
        ----------
        rows : DataFrame

        Returns
        -------
        frozen scipy distribution

        Examples
        --------
        >>> float(cs.designs.linear.oracle({"z": [1], "w": [1]}).median())
        3.0
        """
        return self._law(self.mean(rows).squeeze())

    @abstractmethod
    def _predictors(self, rng: np.random.Generator, n: int, shifted: bool) -> dict[str, Floats]: ...

    @abstractmethod
    def _mean(self, rows: Any) -> Floats: ...

    def _responses(self, rng: np.random.Generator, mean: Floats, shifted: bool) -> Floats:
        return rng.normal(mean)

    def _law(self, mean: Floats) -> Any:
        from scipy import stats

        return stats.norm(mean)


def _normal_pair(
    rng: np.random.Generator, n: int, *, mean: float, variance: float, correlation: float
) -> dict[str, Floats]:
    """Draw z and w, which share a mean and a variance."""
    first, second = rng.normal(0, np.sqrt(variance), (2, n))
    z = mean + first
    w = mean + correlation * first + np.sqrt(1 - correlation**2) * second
    return {"z": z, "w": w}


@dataclass(frozen=True)
class Linear(Design):
    """y = −1 + 2z + 2w + standard normal noise. The shift moves z and w by 2.

    Parameters
    ----------
    n, n_new : int
        As in `Design`.
    shifted_variance : float, default 1
        The paper prints 0.5, but its Table 2 reproduces with 1.

    Examples
    --------
    >>> round(float(cs.designs.Linear().draw(10_000, seed=1, shifted=True)["z"].mean()))
    2
    """

    shifted_variance: float = 1.0

    def _predictors(self, rng: np.random.Generator, n: int, shifted: bool) -> dict[str, Floats]:
        if shifted:
            return _normal_pair(rng, n, mean=2, variance=self.shifted_variance, correlation=0.8)
        return _normal_pair(rng, n, mean=0, variance=0.5, correlation=0.5)

    def _mean(self, rows: Any) -> Floats:
        return -1 + 2 * rows["z"] + 2 * rows["w"]


@dataclass(frozen=True)
class Poisson(Design):
    """Counts with mean exp(−1 + z + w). The shift moves z and w by 1, and doubles their variance.

    Parameters
    ----------
    n, n_new : int
        As in `Design`.

    Examples
    --------
    >>> cs.designs.Poisson().mean({"z": [0.5], "w": [0.5]})
    array([1.])
    """

    def _predictors(self, rng: np.random.Generator, n: int, shifted: bool) -> dict[str, Floats]:
        if shifted:
            return _normal_pair(rng, n, mean=2, variance=0.4, correlation=0.5)
        return _normal_pair(rng, n, mean=1, variance=0.2, correlation=0.5)

    def _mean(self, rows: Any) -> Floats:
        return np.exp(-1 + rows["z"] + rows["w"])

    def _responses(self, rng: np.random.Generator, mean: Floats, shifted: bool) -> Floats:
        return rng.poisson(mean)

    def _law(self, mean: Floats) -> Any:
        from scipy import stats

        return stats.poisson(mean)


@dataclass(frozen=True)
class RobustShift(Design):
    """A sparse linear model in x1 to x50, whose predictors and noise both shift.

    The target's mean is (η, −η, 0, …). Its noise has 10% beyond ±1.8598, where the source's has
    6.3%: a KL divergence of 0.01. So the joint shift has a radius of 0.01 + η².

    Parameters
    ----------
    n, n_new : int, default 2000 and 1000
        As in `Design`.
    eta : float, default 0.5

    Examples
    --------
    >>> cs.designs.RobustShift(eta=0.8).draw(5, seed=1).shape
    (5, 51)
    """

    n: int = 2000
    n_new: int = 1000
    eta: float = 0.5

    def ratio(self, rows: Any) -> Floats:
        """The true density ratio of the predictors, for `fit.under_shift`.

        Parameters
        ----------
        rows : DataFrame

        Returns
        -------
        ndarray

        Examples
        --------
        >>> cs.designs.RobustShift(eta=0.5).ratio({"x1": [0.5], "x2": [0]})
        array([1.])
        """
        rows = as_frame(rows, "rows")
        return np.exp(self.eta * (rows["x1"] - rows["x2"] - self.eta)).to_numpy()

    def _predictors(self, rng: np.random.Generator, n: int, shifted: bool) -> dict[str, Floats]:
        x = rng.normal(size=(50, n))
        if shifted:
            x[0] += self.eta
            x[1] -= self.eta
        return {f"x{number}": column for number, column in enumerate(x, 1)}

    def _mean(self, rows: Any) -> Floats:
        return 15 / np.sqrt(1000) * sum(rows[f"x{number}"] for number in range(1, 11))

    def _responses(self, rng: np.random.Generator, mean: Floats, shifted: bool) -> Floats:
        if not shifted:
            return rng.normal(mean)
        from scipy.special import ndtr, ndtri

        # Each tail beyond 1.8598 is given 5% of the draws, and keeps its normal shape.
        tail = ndtr(-1.8598)
        chance = np.interp(rng.random(len(mean)), (0, 0.05, 0.95, 1), (0, tail, 1 - tail, 1))
        return mean + ndtri(chance)


def confounded(n: int, seed: Any = None, rho: float = 0.0) -> pd.DataFrame:
    """Draw an observational study in which the effect of `t` is 2 + x on average.

    Parameters
    ----------
    n : int
    seed : int or Generator, optional
    rho : float, default 0
        Hidden confounding: the treated would do better under either arm, by a KL radius of this.

    Returns
    -------
    DataFrame
        The covariate `x`, the treatment `t` and the outcome `y`; and the potential outcomes `y0`
        and `y1`, which a real study would not have.

    Examples
    --------
    >>> list(cs.designs.confounded(5, seed=1))
    ['x', 't', 'y', 'y0', 'y1']
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, n)
    t = rng.binomial(1, 1 / (1 + np.exp(-x)))
    # Normal laws of unit variance that are d apart have a KL divergence of d²/2.
    advantage = np.sqrt(2 * rho) * t
    y0 = rng.normal(x) + advantage
    y1 = rng.normal(2 + 2 * x) + advantage
    return pd.DataFrame({"x": x, "t": t, "y": np.where(t, y1, y0), "y0": y0, "y1": y1})


linear = Linear()
poisson = Poisson()
