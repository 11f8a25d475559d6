"""The `model` check: whether the formula is as good as the reference."""

from dataclasses import replace

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.blocks import blocks, members
from conformal_stats.core.learners.glm.fit import LinearFit, fit_linear
from conformal_stats.core.learners.glm.likelihood import Likelihood
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.rows import Rows
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.homeostasis.checks import Check, chi_squared, independent_terms
from conformal_stats.homeostasis.reference import Reference


def check_model(fitted: Fitted, reference: Reference, rows: Rows) -> Check:
    """Test the fit against the reference. `rows` are the fit's own that the reference kept."""
    fit = fitted.fit
    if not isinstance(fit, LinearFit):
        return _compare_losses(fitted.calibration, reference)
    glm_rows, y = fitted.family.as_glm(rows, reference.y)
    if len(fitted.calibration.fitting) != len(y) or not reference.kept.all():
        fit = fit_linear(glm_rows, y, fitted.family)
    z = fit.basis.whiten(rows.x)
    likelihood = Likelihood(replace(glm_rows, matrix=z), y, fit.family)
    eta = likelihood.eta(fit.coordinates)
    return _score_test(
        z,
        reference.added_columns(rows),
        gradient=likelihood.gradients(eta),
        information=likelihood.expected_curvature(eta),
        clusters=rows.clusters,
    )


def _score_test(
    z: Floats, added: Floats, *, gradient: Floats, information: Floats, clusters: Ints | None
) -> Check:
    """The robust score test of adding columns to a GLM whose whitened design is z."""
    weighted = z.T * information
    overlap = np.linalg.lstsq(weighted @ z, weighted @ added, rcond=1e-14)[0]
    covariance = np.zeros((added.shape[1], added.shape[1]))
    # A cluster must not be cut in two.
    for block in blocks(*added.shape) if clusters is None else [slice(None)]:
        terms = added[block] - z[block] @ overlap
        terms *= gradient[block, None]
        terms = independent_terms(terms, clusters)
        covariance += terms.T @ terms
    # What is left of a column that the fit already spans is rounding error.
    scale = np.sqrt(np.mean(gradient**2) * np.einsum("ij,ij->j", added, added)) + 1e-300
    return chi_squared(gradient @ added - gradient @ z @ overlap, covariance, scale)


def _compare_losses(ours: Calibration, reference: Reference) -> Check:
    """A one-sided paired test that held-out squared errors exceed the reference's."""
    from scipy.special import ndtr

    scored = reference.calibration.scored
    rows = reference.rows.take(scored)
    y = reference.y[scored]
    our_means = _held_out_means(ours)[reference.kept[ours.scored]]
    their_means = _held_out_means(reference.calibration)
    if our_means.ndim == 2:
        # The Brier score, from the probability of each label.
        outcomes = y[:, None] == np.arange(our_means.shape[1])
        our_losses = ((outcomes - our_means) ** 2).sum(axis=1)
        their_losses = ((outcomes - their_means) ** 2).sum(axis=1)
    else:
        unit = reference.pearson(rows).unit
        our_losses = ((y - our_means) / unit) ** 2
        their_losses = ((y - their_means) / unit) ** 2
    excess = our_losses - their_losses
    deviations = independent_terms(excess - excess.mean(), rows.clusters)
    std_error = np.linalg.norm(deviations) / len(y) + 1e-9 * our_losses.mean() + 1e-300
    statistic = float(excess.mean() / std_error)
    return Check(statistic, float(ndtr(-statistic)))


def _held_out_means(calibration: Calibration) -> Floats:
    """Each calibration row's expected response, under the fit that did not see it."""
    if calibration.held.is_ordered and not calibration.fit.family.has_labels:
        return calibration.held.fit
    if calibration.learner.has_moves and calibration.partition is None:
        return calibration.held.fit
    rows = calibration.rows.take(calibration.scored)
    means = calibration.fit.mean(rows)
    for key, picks in members(calibration.scored_by):
        means[picks] = calibration.fits[key].mean(rows.take(picks))
    return means
