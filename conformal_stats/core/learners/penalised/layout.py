"""The parameters of the variances. As lme4's θ do, they fill a lower triangular root.

An entry on the diagonal is the sinh of its parameter, which is linear near a variance of 0 and
logarithmic far from it. Those below it are their parameters times its cosh.
"""

from typing import NamedTuple

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.learners.penalised.design import MixedDesign


class ParameterLayout(NamedTuple):
    """The root is `axes` times a triangle that has a block for each term.

    Each strength λ counts as a term, whose root is 1/√λ. `rows` and `columns` place the parameters.
    `diagonal` lists those on the diagonal, and `wide_terms` the terms that have others.
    """

    wide_terms: list[slice]
    rows: Ints
    columns: Ints
    diagonal: Ints
    axes: Floats

    @classmethod
    def of(cls, design: MixedDesign) -> "ParameterLayout":
        wide_terms = []
        start = 0
        for effects in design.random.effects:
            for term in effects.grouping.terms.values():
                if term.stop - term.start > 1:
                    wide_terms.append(slice(start + term.start, start + term.stop))
            start += effects.shape.columns
        axes = np.eye(start + len(design.roughness))
        triangle = axes.copy()
        for term in wide_terms:
            triangle[term, term] = np.tri(term.stop - term.start)
        rows, columns = triangle.nonzero()
        return cls(wide_terms, rows, columns, np.flatnonzero(rows == columns), axes)

    def parameters(self, deviations: Floats) -> Floats:
        """Those that give independent effects along the axes, with these standard deviations."""
        return np.arcsinh(deviations[self.rows]) * (self.rows == self.columns)

    def root(self, parameters: Floats) -> Floats:
        diagonal = parameters[self.diagonal]
        triangle = np.zeros(self.axes.shape)
        triangle[self.rows, self.columns] = parameters
        triangle *= np.cosh(diagonal)
        triangle.flat[:: len(triangle) + 1] = np.sinh(diagonal)
        return self.axes @ triangle

    def slopes(self, parameters: Floats, root: Floats) -> Floats:
        """For each parameter, the derivative of the one column of the root that it moves."""
        diagonal = parameters[self.diagonal]
        slopes = self.axes.take(self.rows, axis=1) * np.cosh(diagonal)[self.columns]
        slopes[:, self.diagonal] += (root - self.axes * np.sinh(diagonal)) * np.tanh(diagonal)
        return slopes

    def principal(self, root: Floats) -> tuple[Floats, Floats]:
        """The axes along which the effects are independent, and their standard deviations."""
        axes = self.axes.copy()
        deviations = np.abs(root.diagonal())
        for term in self.wide_terms:
            axes[term, term], deviations[term], _ = np.linalg.svd(root[term, term])
        return axes, deviations

    def absolute(self, matrix: Floats) -> Floats:
        """Each term's block of a symmetric matrix, without the signs of its eigenvalues."""
        blocks = np.diag(np.abs(matrix.diagonal()))
        for term in self.wide_terms:
            values, vectors = np.linalg.eigh(matrix[term, term])
            blocks[term, term] = vectors * np.abs(values) @ vectors.T
        return blocks
