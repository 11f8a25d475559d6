"""What a fit is: a mean, and whatever else it has to say of itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.core.families.family import Family
from conformal_stats.core.linalg.basis import Basis
from conformal_stats.core.rows import Rows


class Coefficients(NamedTuple):
    """A fit's coefficients, with the column of the design that each multiplies, or −1."""

    values: Floats
    columns: Ints


class RowInformation(NamedTuple):
    """What each row adds to the gradient, and to the information matrix.

    The second is Σ r rᵀ over the lines r of the row's matrix in `roots`.
    """

    gradients: Floats
    roots: Floats


@dataclass(frozen=True, eq=False)
class Information:
    """What the rows say of the coefficients, in coordinates where the information matrix is I.

    The coefficients are `root` times those coordinates, so that at a dispersion of 1 their
    covariance is `root @ root.T`. Those of a smooth are not among the `tested` ones.
    """

    root: Floats
    # For standard errors that rest on no model of the variance.
    by_row: Callable[[], RowInformation] | None = None
    tested: Ints | None = None
    # The denominator's degrees of freedom for a test of some orthonormal columns of coordinates,
    # where those are not the residual ones.
    degrees: Callable[[Floats], float] | None = None
    # For each grouping, how the covariance of its q effects moves with the coordinates: an array
    # of q by q by coordinates. It is empty where the variances are not among the coordinates.
    variance_roots: Sequence[Floats] = ()

    @classmethod
    def of(
        cls, matrix: Floats, to_coefficients: Floats, by_row: Callable[[], RowInformation]
    ) -> "Information":
        """From the information `matrix`, and its rows' parts, in any well-scaled coordinates."""
        values, vectors = np.linalg.eigh(matrix)
        # Under separation, rounding can leave a direction with less than no information.
        standardising = vectors / np.sqrt(np.maximum(values, 1e-16 * values.max(initial=1e-200)))

        def standardised() -> RowInformation:
            return RowInformation(*(part @ standardising for part in by_row()))

        return cls(to_coefficients @ standardising, standardised)


class Fit(ABC):
    """A fitted learner. A subclass needs only `family` and `mean`.

    One that has `coefficients` gets them printed, and with `information` they get tests.
    """

    # The family, with any dispersion that was learned.
    family: Family
    # The size of the terms that add up to a mean, which sets its rounding.
    magnitude: float = 0.0
    # The multiple of the family's variance that goes with `effect_variance`.
    scale: float = 1.0
    # The basis in which it is a plain GLM, if it is one. Textbook intervals need that.
    basis: Basis | None = None
    # Why it has no coefficients, if it has none, and what to do instead.
    lack_of_coefficients: str = (
        "this fit's `learner` has none. Use fit.update(learner=None), fit.importance(), or the "
        "estimator in fit.model"
    )

    @abstractmethod
    def mean(self, rows: Rows) -> Floats: ...

    def has_no_mean(self, rows: Rows) -> Mask:
        """Mark the rows that lie past a pole of the link."""
        return np.zeros(len(rows), dtype=bool)

    def effect_variance(self, rows: Rows) -> Floats | None:
        """The variance that unknown random effects give each mean."""
        return None

    @property
    def coefficients(self) -> Coefficients | None:
        return None

    def coefficient_names(self, columns: Sequence[str], labels: Any) -> list[Any]:
        """Name the coefficients, given the names of the design's columns and of any labels."""
        assert self.coefficients is not None
        return [columns[column] for column in self.coefficients.columns]

    def explain_coefficients(self, labels: Any) -> str:
        """What a summary says of their meaning, where that is not the usual one."""
        return ""

    @property
    def freedom(self) -> float:
        """The degrees of freedom that it has used."""
        return np.nan if self.coefficients is None else len(self.coefficients.values)

    @property
    def freedom_by_penalty(self) -> Mapping[str, float]:
        """The effective degrees of freedom of each penalised term."""
        return {}

    def information(self, rows: Rows, y: Floats) -> Information | None:
        """That of the rows which it was fitted to."""
        return None

    def deviance(self, rows: Rows, y: Floats) -> float:
        rows, y = self.family.as_glm(rows, y)
        weights = 1.0 if rows.weights is None else rows.weights
        with np.errstate(all="ignore"):
            return float(self.family.to_statsmodels().deviance(y, self.mean(rows), weights))

    def log_likelihood(self, rows: Rows, y: Floats) -> float:
        with np.errstate(all="ignore"):
            return self.family.log_likelihood(rows, y, self.mean(rows), self.deviance(rows, y))
