"""The kinds of stored result whose numbers have changed, as the changelog lists them."""

import datetime
from itertools import pairwise
from typing import Any

from conformal_stats.formula.syntax.tokens import tokenize
from conformal_stats.storage.packing import State

_COUNTS = ("poisson", "quasipoisson", "negative_binomial")
_AMOUNTS = ("gamma", "inverse_gaussian", "tweedie")


def changes_since_format_2(state: State, call: State | None) -> list[str]:
    """A sentence for each change that touches a result in format 2, with the call that it holds."""
    if call is None:
        return []
    arguments = call["arguments"]
    family = call["family"]["name"]
    words = [token.text for token in tokenize(call["formula"])]
    has_levels = ("(", "1", "|") in zip(words, words[1:], words[2:], strict=False)
    has_smooths = ("s", "(") in pairwise(words)
    applies = {
        "Forecasts now come from a working model whose level and coefficients move, in which "
        "each unit of a panel has its own level, and all horizons share their calibration.": (
            arguments.get("time") is not None
        ),
        "Tweedie amounts now have a two-part working law, whose default method is cv+.": (
            family == "tweedie" and arguments["score"] in (None, "quantile")
        ),
        "A Tweedie amount's variance now grows in proportion to its exposure.": (
            family == "tweedie" and arguments["exposure"] is not None
        ),
        "Standard errors under `cluster` now have a correction for few clusters.": (
            arguments.get("cluster") is not None and not arguments.get("inference")
        ),
        "The standard errors of a quasibinomial fit now allow for its trials.": (
            family == "quasibinomial" or "X2" in str(arguments.get("inference"))
        )
        and (arguments.get("trials") is not None or call["formula"].startswith("cbind")),
        "Smooths, random effects and ridge are now fitted to REML's highest maximum, by Laplace's "
        "approximation where that is needed, and ridge treats all levels of a factor alike.": (
            call["learner"] is None
            and (has_levels or has_smooths or arguments.get("penalty") == "ridge")
        ),
        "A loaded `learner` now calibrates new levels as it did before it was saved.": (
            has_levels and call["learner"] is not None
        ),
        "Scores now allow for the variance of random effects, whose levels are no columns.": (
            has_levels
            and (
                call["learner"] is None
                or family != "gaussian"
                or call["scale"] == "auto"
                or arguments["score"] == "cqr"
            )
        ),
        "Estimated density ratios and propensities now rest on bounded features, and no "
        "calibration row may hold a large share of their mass.": (
            "classifiers" in state.get("drawn", {})
        ),
        'With a factor, scale="auto" now treats all its levels alike.': call["scale"] == "auto",
        "The standard errors of an ordinal fit now come from its exact information.": (
            family == "ordinal" and call["learner"] is None
        ),
    }
    if not arguments.get("guards", True):
        # It was first saved in format 1.
        applies |= {
            "Pearson's score now takes a count's variance at a mean no lower than a floor.": (
                family in _COUNTS and arguments["score"] == "pearson"
            ),
            "The spread of a `scale` formula is now drawn toward the common one.": (
                call["scale"] is not None
            ),
            "A `learner`'s means of amounts now have a floor that is learned from the rows.": (
                call["learner"] is not None and family in _AMOUNTS
            ),
            "Terms now see zoned times that are held as objects in their own zone, not in UTC.": (
                any(map(_holds_zoned_objects, call["data"]["columns"]))
            ),
        }
    return [sentence for sentence, does_apply in applies.items() if does_apply]


def _holds_zoned_objects(column: tuple[Any, ...]) -> bool:
    labels = column[2] if column[0] == "coded" else []
    return any(isinstance(label, datetime.datetime) and label.tzinfo for label in labels)
