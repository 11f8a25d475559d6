"""A fit's coefficients, whichever learner gave them."""

from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.inference.parametric import Estimates, Parametric
from conformal_stats.inference.parametric_glm import GlmCoefficients
from conformal_stats.inference.parametric_labels import (
    MultinomialCoefficients,
    OrdinalCoefficients,
)
from conformal_stats.inference.parametric_penalised import PenalisedCoefficients
from conformal_stats.prediction.remembering import once_per_fit

KINDS: list[type[Parametric]] = [
    GlmCoefficients,
    MultinomialCoefficients,
    OrdinalCoefficients,
    PenalisedCoefficients,
]


def find_parametric(fitted: Fitted) -> Parametric | None:
    """The fit's coefficients, if its learner has any."""
    return next((kind(fitted) for kind in KINDS if isinstance(fitted.fit, kind.fit_type)), None)


def parametric_of(fitted: Fitted, asked: str) -> Parametric:
    """The fit's coefficients, without which what was `asked` is an error."""
    parametric = find_parametric(fitted)
    if parametric is None:
        raise ConformalError(
            f"{asked} needs a GLM, and this fit has a `learner`. Use fit.update(learner=None), "
            "fit.importance(), or the estimator in fit.model."
        )
    return parametric


@once_per_fit
def estimates_of(fitted: Fitted) -> Estimates:
    """The coefficients with their covariance, which costs a statsmodels fit."""
    return parametric_of(fitted, "Inference on coefficients").estimates()
