"""The likelihoods of multinomial and proportional-odds regression."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks
from conformal_stats.core.linalg.newton import Slope
from conformal_stats.matrices import weighted_gram

# This ridge on whitened coordinates keeps a separated fit finite, and no other fit notices.
RIDGE = 1e-9


@dataclass(frozen=True, eq=False)
class LabelLikelihood(ABC):
    """The likelihood of `codes`, which take every value under `count`, on a whitened design."""

    z: Floats
    codes: Ints
    count: int
    weights: Floats
    offset: Floats | None = None

    @property
    def size(self) -> int:
        return len(self.codes)

    @abstractmethod
    def slope(self, parameters: Floats) -> Slope: ...

    @abstractmethod
    def information(self, parameters: Floats) -> Floats:
        """Minus the Hessian of the log likelihood."""

    @abstractmethod
    def slopes_by_label(self, parameters: Floats) -> tuple[Floats, Floats]:
        """By row and label: the probability, and the gradient of its log."""

    @abstractmethod
    def constant_fit(self) -> Floats:
        """Parameters that give every row about the same probabilities."""


class MultinomialLikelihood(LabelLikelihood):
    """The parameters are the coordinates of each label's log odds against the first."""

    @cached_property
    def _weighted_z(self) -> Floats:
        return self.z * self.weights[:, None]

    @cached_property
    def _sums(self) -> Floats:
        return (self.codes == np.arange(1, self.count)[:, None]) @ self._weighted_z

    def _coordinates(self, parameters: Floats) -> Floats:
        return parameters.reshape(self.count - 1, self.z.shape[1])

    def slope(self, parameters: Floats) -> Slope:
        coordinates = self._coordinates(parameters)
        probabilities, log_totals = softmax(coordinates @ self.z.T)
        loss = log_totals @ self.weights - np.sum(coordinates * self._sums)
        return Slope(-float(loss), (self._sums - probabilities[1:] @ self._weighted_z).ravel())

    def information(self, parameters: Floats) -> Floats:
        probabilities = softmax(self._coordinates(parameters) @ self.z.T)[0][1:]
        width = self.z.shape[1]
        matrix = np.zeros((len(parameters), len(parameters)))
        for block in blocks(len(self.z), len(parameters)):
            z = self.z[block] * np.sqrt(self.weights[block, None])
            products = (probabilities.T[block, :, None] * z[:, None, :]).reshape(len(z), -1)
            matrix -= products.T @ products
        for label, chances in enumerate(probabilities):
            own = slice(label * width, (label + 1) * width)
            matrix[own, own] += weighted_gram(self.z, chances * self.weights)
        return matrix

    def slopes_by_label(self, parameters: Floats) -> tuple[Floats, Floats]:
        probabilities = softmax(self._coordinates(parameters) @ self.z.T)[0].T
        errors = np.eye(self.count)[:, 1:] - probabilities[:, None, 1:]
        slopes = errors[..., None] * self.z[:, None, None, :]
        return probabilities, slopes.reshape(len(self.z), self.count, -1)

    def constant_fit(self) -> Floats:
        log_counts = np.log(np.bincount(self.codes))
        return np.outer(log_counts[1:] - log_counts[0], self.z.mean(axis=0)).ravel()


class ProportionalOddsLikelihood(LabelLikelihood):
    """Pr(label ≤ k) is logistic in cut k − η. The parameters are the cuts, then η's coordinates."""

    def _cuts_and_eta(self, parameters: Floats) -> tuple[Floats, Floats]:
        cuts = np.concatenate([[-np.inf], parameters[: self.count - 1], [np.inf]])
        eta = self.z @ parameters[self.count - 1 :]
        if self.offset is not None:
            eta += self.offset
        return cuts, eta

    def _ends(self, parameters: Floats) -> tuple[Floats, Floats, Floats]:
        """The latent range of each row's label, and the width of each label's."""
        cuts, eta = self._cuts_and_eta(parameters)
        return cuts[self.codes] - eta, cuts[self.codes + 1] - eta, np.diff(cuts)

    def _by_label(self, values: Floats) -> Floats:
        return np.bincount(self.codes, values * self.weights, minlength=self.count)

    def slope(self, parameters: Floats) -> Slope:
        from scipy.special import expit, log_expit

        # A row's probability is expit(upper) · expit(−lower) · (1 − exp(−width)).
        lower, upper, widths = self._ends(parameters)
        sizes = np.bincount(self.codes, self.weights)
        loss = -(log_expit(upper) + log_expit(-lower)) @ self.weights
        loss -= sizes @ np.log(-np.expm1(-widths))
        by_upper = expit(-upper)
        by_lower = -expit(lower)
        by_width = sizes / np.expm1(widths)
        by_cut = self._by_label(by_upper)[:-1] + self._by_label(by_lower)[1:] - np.diff(by_width)
        by_eta = -(by_upper + by_lower) * self.weights
        return Slope(-float(loss), np.append(by_cut, by_eta @ self.z))

    def information(self, parameters: Floats) -> Floats:
        from scipy.special import expit

        lower, upper, widths = self._ends(parameters)
        at_lower = expit(lower) * expit(-lower)
        at_upper = expit(upper) * expit(-upper)
        with np.errstate(over="ignore"):
            by_width = np.bincount(self.codes, self.weights) / (2 * np.sinh(widths / 2)) ** 2
        steps = np.diff(np.eye(self.count + 1), axis=0)[:, 1:-1]
        among_cuts = np.diag(self._by_label(at_upper)[:-1] + self._by_label(at_lower)[1:])
        among_cuts += steps.T @ (by_width[:, None] * steps)
        across = np.zeros((self.count - 1, self.z.shape[1]))
        for index, column in enumerate(self.z.T):
            across[:, index] -= self._by_label(at_upper * column)[:-1]
            across[:, index] -= self._by_label(at_lower * column)[1:]
        among_slopes = weighted_gram(self.z, (at_lower + at_upper) * self.weights)
        return np.block([[among_cuts, across], [across.T, among_slopes]])

    def slopes_by_label(self, parameters: Floats) -> tuple[Floats, Floats]:
        from scipy.special import expit

        cuts, eta = self._cuts_and_eta(parameters)
        below = expit(cuts - eta[:, None])
        probabilities = np.maximum(np.diff(below), 1e-300)
        densities = below * (1 - below)
        signs = np.diff(np.eye(self.count + 1), axis=0)[:, 1:-1]
        by_cut = signs * densities[:, None, 1:-1]
        by_slope = -np.diff(densities)[..., None] * self.z[:, None, :]
        return probabilities, np.concatenate([by_cut, by_slope], axis=2) / probabilities[..., None]

    def constant_fit(self) -> Floats:
        below = np.bincount(self.codes).cumsum()[:-1]
        cuts = np.log(below / (len(self.codes) - below))
        if self.offset is not None:
            cuts += self.offset.mean()
        return np.append(cuts, np.zeros(self.z.shape[1]))


def softmax(log_odds: Floats) -> tuple[Floats, Floats]:
    """Probabilities by label and row, from log odds against a first label, and their log totals."""
    values = np.vstack([np.zeros(log_odds.shape[1]), log_odds])
    largest = values.max(axis=0)
    values -= largest
    np.exp(values, out=values)
    totals = values.sum(axis=0)
    values /= totals
    return values, largest + np.log(totals)
