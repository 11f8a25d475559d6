"""What a call asks for, with its penalised terms, and what the parts that answer it share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np

from conformal_stats.arrays import Floats, Ints
from conformal_stats.choices import Choice, Choices
from conformal_stats.core.families.family import Family
from conformal_stats.core.rows import Rows
from conformal_stats.errors import ConformalError, listing

# --------------------------------------------------------------------------------------------------
# The kinds of penalised term, as the core sees them.
#
# Rows carry their random effects in two roles: "levels" has a column of codes for each grouping,
# with −1 for a new level, and "slopes" has the columns that the effects multiply.

_MOST_DUMMIES = 5000


@dataclass(frozen=True, eq=False)
class Smooth:
    """Its `columns` have the coefficients `directions @ c`, and the penalty λ @ roughness @ c².

    `roughness` has a line for each strength λ.
    """

    name: str
    columns: Ints
    directions: Floats
    roughness: Floats

    @property
    def widths(self) -> dict[str, int]:
        return {self.name: len(self.columns)}


@dataclass(frozen=True, eq=False)
class Ridge:
    """The `columns` times the sparse matrix `features` are standardised, and then penalised.

    Their coefficients have prior variances in the ratios of `variances`.
    """

    columns: Ints
    features: Any
    variances: Floats

    name: ClassVar[str] = "ridge"

    @property
    def widths(self) -> dict[str, int]:
        return {self.name: len(self.columns)}


@dataclass(frozen=True, eq=False)
class Grouping:
    """The random effects of the `count` levels of one `group`, such as g or a:b.

    `place` is its column of the levels, and `columns` are its slopes. `terms` divides those, by
    name, into sets that are independent of each other.
    """

    group: str
    count: int
    place: int
    columns: slice
    terms: dict[str, slice]

    @property
    def name(self) -> str:
        return " + ".join(self.terms)

    @property
    def widths(self) -> dict[str, int]:
        """The number of effects of each term."""
        return {name: self.count * (term.stop - term.start) for name, term in self.terms.items()}

    def levels(self, rows: Rows) -> Ints:
        return rows.roles["levels"][:, self.place]

    def slopes(self, rows: Rows) -> Floats:
        return rows.roles["slopes"][:, self.columns]


class Recoding(NamedTuple):
    """A design times the sparse `matrix` has a dummy for every level of each factor.

    A new column's `share` is what it has of a degree of freedom: 2/3 for one dummy of three.
    """

    matrix: Any
    shares: Floats


Penalty: TypeAlias = Smooth | Ridge | Grouping


def groupings_among(penalties: Sequence[Penalty]) -> list[Grouping]:
    return [penalty for penalty in penalties if isinstance(penalty, Grouping)]


def is_nested(inner: Ints, outer: Ints) -> bool:
    """Whether the rows of each inner level all have one outer level."""
    outer_of = np.empty(inner.max() + 1, dtype=outer.dtype)
    outer_of[inner] = outer
    return bool((outer_of[inner] == outer).all())


def with_dummies(rows: Rows, groupings: Sequence[Grouping]) -> Rows:
    """Give each random effect a column of the design, for a learner that knows of no levels."""
    if not groupings:
        return rows
    count = sum(sum(grouping.widths.values()) for grouping in groupings)
    if count > _MOST_DUMMIES:
        raise ConformalError(
            f"This call needs a column for each random effect. There are {count:,}, and the limit "
            f"is {_MOST_DUMMIES:,}. Leave out the `learner`, or give `ratio` as a formula."
        )
    parts = [rows.x]
    for grouping in groupings:
        dummies = grouping.levels(rows)[:, None] == np.arange(grouping.count)
        parts += [dummies * slope[:, None] for slope in grouping.slopes(rows).T]
    return replace(rows, matrix=np.hstack(parts))


# --------------------------------------------------------------------------------------------------
# What a call asks for, and what the parts that answer it have in common.

# The names under which a request holds `by`, where that is not a column of groups.
BY_FORMULA = "by=<formula>"
BY_CLASS = "by=<response>"
# The choices that are made by giving an argument at all, whatever its value.
_OF_ARGUMENTS = {
    "bounds": Choice.BOUNDS,
    "by": Choice.BY,
    BY_CLASS: Choice.BY_CLASS,
    BY_FORMULA: Choice.BY_FORMULA,
    "cluster": Choice.CLUSTER,
    "cov_type": Choice.COV_TYPE,
    "exposure": Choice.EXPOSURE,
    "frequency": Choice.FREQUENCY,
    "learner": Choice.LEARNER,
    "penalty": Choice.PENALTY,
    "sampling": Choice.SAMPLING,
    "scale": Choice.SCALE,
    "series": Choice.SERIES,
    "time": Choice.TIME,
    "trials": Choice.TRIALS,
    "weights": Choice.WEIGHTS,
}


@dataclass(frozen=True, eq=False)
class Request:
    """A call without its tables.

    `arguments` holds those that were given. One that was given row by row is an array over the
    complete rows. `seed` is the user's, or else one drawn for a random procedure, or else 0.
    """

    family: Family
    arguments: Mapping[str, Any] = field(default_factory=dict)
    penalties: tuple[Penalty, ...] = ()
    seed: int = 0
    # For `scale="auto"`: the design's columns in a coding that no baseline changes.
    recoding: Recoding | None = None

    @property
    def groupings(self) -> list[Grouping]:
        return groupings_among(self.penalties)

    def has(self, argument: str) -> bool:
        return argument in self.arguments

    def get(self, argument: str, default: Any = None) -> Any:
        return self.arguments.get(argument, default)

    @cached_property
    def choices(self) -> Choices:
        """What it chooses, in the terms of the table of what combines."""
        family = self.family
        method = self.get("method")
        score = self.get("score")
        of_family = {
            Choice.LABELS: family.has_labels,
            Choice.SEVERAL_LABELS: family.fit_is_label,
            Choice.LABEL_REGRESSION: family.fit_is_label and not self.has("learner"),
            Choice.UNORDERED_LABELS: not family.is_ordered,
            Choice.DISCRETE: family.discrete,
            Choice.CENSORED: family.is_censored,
            Choice.ACCELERATED_TIMES: family.is_censored and not family.has_baseline_hazard,
            Choice.NOT_BINOMIAL: "trials" not in family.arguments,
        }
        of_link = {
            Choice.NOT_LEAST_SQUARES: not family.is_least_squares,
            Choice.NOT_LOG_LINK: family.link != "Log",
        }
        of_method = {
            Choice.JACKKNIFE: method == "jackknife+",
            Choice.FULL: method == "full",
            Choice.ACI: method == "aci",
            Choice.FORECASTING_METHOD: method in ("rolling", "aci"),
            Choice.EXCHANGEABLE_METHOD: method in ("jackknife+", "cv+", "full", "split"),
            Choice.SEVERAL_MODELS: method in ("jackknife+", "cv+", "full", "rolling", "aci"),
        }
        of_score = {
            Choice.CQR: score == "cqr",
            Choice.NOT_QUANTILE_SCORE: score not in (None, "quantile"),
            Choice.SCORE_OF_NUMBERS: score not in (None, "quantile", "residual"),
        }
        groups = {
            f"the {family.name} family": of_family,
            f"the {family.name} family with the {family.link} link": of_link,
            f'method="{method}"': of_method,
            f'score="{score}"': of_score,
            'scale="auto"': {Choice.AUTO_SCALE: self.get("scale") == "auto"},
            "a smooth such as s(x)": {Choice.SMOOTH: Smooth in map(type, self.penalties)},
            "a random term such as (1 | g)": {Choice.RANDOM_TERM: bool(self.groupings)},
        }
        plain = [_OF_ARGUMENTS[name] for name in self.arguments if name in _OF_ARGUMENTS]
        plain += [] if self.groupings else [Choice.NO_RANDOM_TERM]
        plain += [] if Choice.TIME in plain else [Choice.NO_TIME]
        return {choice: choice.value for choice in plain} | {
            choice: words
            for words, group in groups.items()
            for choice, is_made in group.items()
            if is_made
        }


class Part:
    """A learner, score, method or rule: one of the choices that make up a procedure."""

    name: ClassVar[str]
    # The arguments that it uses. An argument that no part of a procedure uses is an error.
    arguments: tuple[str, ...] = ()
    # The method that it asks for, where the user names none.
    default_method: str | None = None
    # Whether it needs a seed, which is then drawn if need be, and shown.
    is_random: bool = False
    # Of the parts of one kind that claim a call, the highest serves it.
    precedence: ClassVar[int] = 0
    # It claims the calls that make all these choices, unless it has a `claims` of its own.
    chosen_by: ClassVar[tuple[Choice, ...]] = ()

    @classmethod
    def is_chosen(cls, request: Request) -> bool:
        return bool(cls.chosen_by) and all(each in request.choices for each in cls.chosen_by)


P = TypeVar("P", bound=Part)


def strongest(claimants: Sequence[type[P]]) -> type[P]:
    """The part whose claim comes first. Equal claims are an error, so no import order decides."""
    highest = max(part.precedence for part in claimants)
    best = [part for part in claimants if part.precedence == highest]
    if len(best) > 1:
        raise ConformalError(
            f"{listing([part.name for part in best])} have an equal claim to this call. "
            "Narrow the `claims` of one, or give it a higher `precedence`."
        )
    return best[0]
