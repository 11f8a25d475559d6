"""The terms in which answers are given: the model's scale, a column's own units, or labels."""

from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.distribution import Bounds, Distribution, Ranks
from conformal_stats.data.frames import as_numbers
from conformal_stats.errors import ConformalError, check_flags, did_you_mean, listing, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.formula import BackTransform

# Less than any atom's share of the mass, and more than its rounding.
_JUST_OVER = Fraction(1, 10**11)
_OTHER_SIDE = {"lower-bound": "upper-bound", "upper-bound": "lower-bound"}


@dataclass(frozen=True, eq=False)
class Units:
    """The scale of the model's response, on which nothing needs converting.

    `labels` name the codes 0, 1, … of a response that has them.
    """

    name: str
    labels: tuple[Any, ...] | None = None

    @staticmethod
    def of(fitted: FittedCall, back_transform: bool = False) -> "Units":
        """The units in which a fit answers."""
        check_flags(back_transform=back_transform)
        design = fitted.design
        if fitted.family.fit_is_label:
            return LabelUnits(fitted.response, design.labels)
        if not back_transform or design.response_is_column or design.has_trials:
            return Units(fitted.response, design.labels)
        if design.back_transform is None or fitted.family.discrete or fitted.family.is_censored:
            raise ConformalError(
                f"back_transform=True cannot undo {fitted.response!r}. It needs a continuous, "
                "uncensored response that rises or falls with one column, such as log(y / 1000), "
                "sqrt(y), 1 / y or qlogis(p). Map other bounds back yourself."
            )
        return ColumnUnits(str(design.back_transform.column), transform=design.back_transform)

    def measured(self, values: Floats) -> Floats:
        """Values on the model's scale, as the numbers in which errors and widths are measured."""
        return values

    def named(self, values: Floats) -> Any:
        """Measured values as users see them, which differs only for labels."""
        return values

    def shown(self, values: Floats) -> Any:
        """Values on the model's scale, as users see them."""
        return self.named(self.measured(values))

    def read(self, y: Any) -> Floats:
        """Responses that a user gave, as `measured` numbers."""
        return as_numbers(y, "y", self.labels)

    def ends(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """The lower and upper end of the image of an interval."""
        return lower, upper

    def bounds(self, bounds: Bounds) -> Bounds:
        return bounds

    def kind(self, interval: str | None) -> str | None:
        """The kind of interval on the model's scale whose image is of this kind."""
        return interval

    def quantile(self, distribution: Distribution, probability: Fraction) -> Any:
        return self.shown(distribution.quantile(probability))

    def ranks(self, distribution: Distribution, rows: Ints, y: Floats) -> Any:
        return distribution.ranks(rows, y)

    def crps(self, distribution: Distribution, y: Floats) -> Floats:
        return distribution.crps(y)

    def mean(self, distribution: Distribution) -> Floats:
        return distribution.mean()


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnUnits(Units):
    """The units of the column that the response is a monotone function of."""

    transform: BackTransform

    def measured(self, values: Floats) -> Floats:
        return self.transform.inverse(values)

    def ends(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        if self.transform.increasing:
            return self.measured(lower), self.measured(upper)
        return self.measured(upper), self.measured(lower)

    def bounds(self, bounds: Bounds) -> Bounds:
        lower, upper = self.ends(bounds.lower, bounds.upper)
        return replace(bounds, lower=lower, upper=upper)

    def kind(self, interval: str | None) -> str | None:
        if self.transform.increasing or not isinstance(interval, str):
            return interval
        return _OTHER_SIDE.get(interval, interval)

    def quantile(self, distribution: Distribution, probability: Fraction) -> Floats:
        if not self.transform.increasing:
            # The k-th smallest value is the image of the k-th largest atom.
            probability = min(1 - probability + _JUST_OVER, Fraction(1))
        return super().quantile(distribution, probability)

    def ranks(self, distribution: Distribution, rows: Ints, y: Floats) -> Any:
        ranks = distribution.ranks(rows, self.transform.forward(y))
        return ranks if self.transform.increasing else MirroredRanks(ranks)

    def crps(self, distribution: Distribution, y: Floats) -> Floats:
        return distribution.crps(y, self.measured)

    def mean(self, distribution: Distribution) -> Floats:
        means = distribution.mean(self.measured)
        if np.isinf(means).any():
            warn(
                f"The mean of {self.name!r} is infinite in {np.isinf(means).sum():,} of "
                f"{len(means):,} rows, whose distribution on the model's scale reaches a value "
                "that the transform sends to infinity, as 1 / y does 0. Use median(), or log(y)."
            )
        return means


@dataclass(frozen=True, eq=False)
class MirroredRanks:
    """The ranks of values whose order is the reverse of the model's."""

    ranks: Ranks

    def q_minus(self) -> Floats:
        return self.ranks.pvalue_less()

    def pvalue_less(self) -> Floats:
        return self.ranks.q_minus()

    def q_plus(self) -> Floats:
        return 1 - self.ranks.q_minus()

    def q(self) -> Floats:
        return 1 - self.ranks.q()

    def pv(self) -> Floats:
        return self.ranks.pv()

    def cdf(self) -> Floats:
        with np.errstate(invalid="ignore"):
            return 1 - self.ranks.mass_below / self.ranks.total


@dataclass(frozen=True, eq=False)
class LabelUnits(Units):
    """Labels, which are given and shown as themselves, and measured by their codes."""

    labels: tuple[Any, ...]

    @property
    def are_numbers(self) -> bool:
        return all(isinstance(label, Real) and not isinstance(label, bool) for label in self.labels)

    def named(self, values: Floats) -> Any:
        labels = np.fromiter([*self.labels, np.nan], float if self.are_numbers else object)
        return labels[np.nan_to_num(values, nan=-1).astype(np.intp)]

    def read(self, y: Any) -> Floats:
        given = np.asarray(y, dtype=object)
        codes = pd.Index(self.labels, dtype=object).get_indexer(given.ravel())
        for label in given.ravel()[(codes < 0) & pd.notna(given.ravel())]:
            hint = did_you_mean(label, self.labels) or f" They are {listing(self.labels, most=12)}."
            raise ConformalError(f"y={label!r} is not a label of {self.name!r}.{hint}")
        return np.where(codes < 0, np.nan, codes).reshape(given.shape)

    def mean(self, distribution: Distribution) -> Floats:
        if not self.are_numbers:
            raise ConformalError(f"The labels of {self.name!r} have no mean. Use pmf().")
        return distribution.mean(self.shown)
