"""Families for a response with several labels, which are coded 0, 1, and so on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from conformal_stats.core.families.family import FAMILIES, Family


class Labels(Family):
    """A fit gives the probability of each label. `highest` is the last label's code."""

    discrete = True
    has_labels = True
    fit_is_label = True
    has_variance = False
    default_score = "quantile"
    scores = ("quantile", "residual")
    cause_of_edge = "separation"

    def for_arguments(self, arguments: Mapping[str, Any]) -> Family:
        self.refuse_weights(
            arguments, "whose response is one label per row. Give each case a row of its own."
        )
        return super().for_arguments(arguments)

    def for_labels(self, labels: tuple[Any, ...] | None) -> Family:
        assert labels is not None
        return replace(self, highest=len(labels) - 1)


class Multinomial(Labels):
    statsmodels_class = "MNLogit"
    response_kind = "labels"
    is_ordered = False

    def describe(self, fitted: Family) -> str:
        return f"multinomial, {self.highest + 1:.0f} labels"


class Ordinal(Labels):
    statsmodels_class = "OrderedModel"
    response_kind = "ordered"

    def describe(self, fitted: Family) -> str:
        return f"ordinal, {self.highest + 1:.0f} labels, proportional odds"


FAMILIES.register(Multinomial(name="multinomial", link="Logit"))
FAMILIES.register(Ordinal(name="ordinal", link="Logit"))
