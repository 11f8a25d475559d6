"""The binomial family: one of two labels, coded 0 and 1, or successes out of trials."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from conformal_stats.arrays import Floats, Mask
from conformal_stats.core.families.family import EDGE, FAMILIES, Family
from conformal_stats.core.families.support import Support
from conformal_stats.core.laws.base import Law
from conformal_stats.core.laws.trials import BernoulliLaw, BetaBinomialLaw
from conformal_stats.core.rows import Rows


class Binomial(Family):
    """A fit gives the probability that a trial succeeds."""

    statsmodels_class = "Binomial"
    canonical_link = "Logit"
    discrete = True
    default_score = "quantile"
    cause_of_edge = "separation"

    def law(self, mean: Floats, scale: Floats | float = 1.0) -> Any:
        from scipy import stats

        return stats.bernoulli(np.clip(mean, EDGE, 1))


class Trials(Binomial):
    """Successes out of each row's `trials`."""

    scores = ("quantile",)
    law_type = BetaBinomialLaw
    arguments = ("trials",)

    def for_arguments(self, arguments: Mapping[str, Any]) -> Family:
        self.refuse_weights(arguments, "where `trials` weighs each row. Leave it out.")
        return super().for_arguments(arguments)

    def describe(self, fitted: Family) -> str:
        return f"{super().describe(fitted)}, successes out of trials"

    def impossible(self, y: Floats, rows: Rows) -> tuple[Mask, str]:
        is_wrong = (y < 0) | (y != np.floor(y)) | (y > rows.roles["trials"])
        return is_wrong, "whole numbers from 0 to the number of trials"

    def support(self, magnitude: float, rows: Rows) -> Support:
        return replace(super().support(magnitude, rows), highest=rows.roles["trials"])

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        return BetaBinomialLaw(mean * rows.roles["trials"], trials=rows.roles["trials"])

    def expected(self, mean: Floats, rows: Rows) -> Floats:
        return mean * rows.roles["trials"]

    def log_likelihood(self, rows: Rows, y: Floats, mean: Floats, deviance: float) -> float:
        from scipy import stats

        return float(stats.binom.logpmf(y, rows.roles["trials"], mean).sum())

    def as_glm(self, rows: Rows, y: Floats) -> tuple[Rows, Floats]:
        trials = rows.roles.get("trials")
        if trials is not None:
            rows = replace(rows.with_roles(trials=None), weights=trials)
            y = y / np.maximum(trials, 1)
        return super().as_glm(rows, y)


class Binary(Binomial):
    """One trial a row."""

    response_kind = "binary"
    has_labels = True
    sets_about_fit = True
    law_type = BernoulliLaw

    def for_arguments(self, arguments: Mapping[str, Any]) -> Family:
        if "trials" in arguments:
            settings = {field.name: getattr(self, field.name) for field in fields(self)}
            return Trials(**settings).for_arguments(arguments)
        self.refuse_weights(
            arguments,
            "whose response is one trial per row. For successes out of several, use `trials`.",
        )
        return super().for_arguments(arguments)

    def working_law(self, mean: Floats, rows: Rows) -> Law:
        return BernoulliLaw(mean)


_BINOMIAL = FAMILIES.register(
    Binary(name="binomial", link="Logit", power=1, dispersion=-1, highest=1)
)
FAMILIES.register(replace(_BINOMIAL, name="quasibinomial", is_quasi=True))
