"""The parameters of the variances. As lme4's θ do, they fill a lower triangular root.

An entry on the diagonal is the sinh of its parameter, which is linear near a variance of 0 and
logarithmic far from it. Those below it are their parameters times its cosh.
"""

from dataclasses import dataclass, replace

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.penalised.design import MixedDesign


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The root is `axes` times a triangle that has a block for each of the `terms`.

    Each strength λ counts as a term, whose root is 1/√λ. `rows` and `columns` place the parameters.
    """

    terms: list[slice]
    rows: Ints
    columns: Ints
    axes: Floats

    @classmethod
    def of(cls, design: MixedDesign) -> "ParameterLayout":
        terms = []
        start = 0
        for effects in design.random.effects:
            for term in effects.grouping.terms.values():
                terms.append(slice(start + term.start, start + term.stop))
            start += effects.shape.columns
        size = start + len(design.roughness)
        terms += [slice(place, place + 1) for place in range(start, size)]
        is_parameter = np.zeros((size, size), dtype=bool)
        for term in terms:
            is_parameter[term, term] = True
        rows, columns = np.nonzero(np.tril(is_parameter))
        return cls(terms, rows, columns, np.eye(size))

    @property
    def diagonal(self) -> Ints:
        """The places of the parameters that stand on the diagonal."""
        return np.flatnonzero(self.rows == self.columns)

    def parameters(self, deviations: Floats) -> Floats:
        """Those that give independent effects along the axes, with these standard deviations."""
        return np.arcsinh(deviations[self.rows]) * (self.rows == self.columns)

    def root(self, parameters: Floats) -> Floats:
        triangle = np.zeros_like(self.axes)
        triangle[self.rows, self.columns] = parameters
        diagonal = triangle.diagonal().copy()
        triangle *= np.cosh(diagonal)
        np.fill_diagonal(triangle, np.sinh(diagonal))
        return self.axes @ triangle

    def slopes(self, parameters: Floats) -> Floats:
        """For each parameter, the derivative of the one column of the root that it moves."""
        places = self.diagonal
        diagonal = parameters[places]
        slopes = self.axes[:, self.rows] * np.cosh(diagonal)[self.columns]
        below = self.root(parameters) - self.axes * np.sinh(diagonal)
        slopes[:, places] += below * np.tanh(diagonal)
        return slopes

    def turned(self, parameters: Floats) -> tuple["ParameterLayout", Floats]:
        """The same variances along their principal axes, where Newton's method does best."""
        root = self.root(parameters)
        axes = np.eye(len(root))
        deviations = np.abs(root.diagonal())
        for term in self.terms:
            if term.stop - term.start > 1:
                axes[term, term], deviations[term], _ = np.linalg.svd(root[term, term])
        return replace(self, axes=axes), self.parameters(deviations)
