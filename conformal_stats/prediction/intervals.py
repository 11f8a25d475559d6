"""Intervals as users get them, with warnings where they are unbounded or dwarf the data."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.distribution import Bounds, Distribution, Rule
from conformal_stats.core.ranks import INTERVALS, miscoverage, rows_needed
from conformal_stats.core.rows import Rows
from conformal_stats.core.scores.labels import LabelDistribution, LabelSets
from conformal_stats.data.frames import name_rows
from conformal_stats.display.summary import percent
from conformal_stats.errors import ConformalError, check_choice, listing, warn
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.prediction.units import Units
from conformal_stats.reading.reader import Cases, Reader
from conformal_stats.reading.roles import ByGroups

# --------------------------------------------------------------------------------------------------
# The warning for intervals that dwarf the fitted responses, with its cause.

_MOST_RANGES = 20
# The cause is judged from no more rows than this.
ROWS_JUDGED = 5000


def vast_rows(fitted: FittedCall, bounds: Bounds) -> Ints:
    """Find the bounded intervals that are many times as wide as the fitted responses' range."""
    # A constant response has no range to compare with.
    limit = _MOST_RANGES * fitted.response_range if fitted.response_range else np.inf
    widths = bounds.widths
    wide = np.flatnonzero(widths > limit)
    return wide[np.isfinite(widths[wide])]


def warn_of_vast_intervals(fitted: FittedCall, labels: pd.Index, x: Floats) -> None:
    """Warn of the rows with these `labels`. `x` is the design of the first of them."""
    rows = name_rows(labels, np.ones(len(labels), dtype=bool))
    warn(
        f"The intervals of {rows} are over {_MOST_RANGES} times as wide as the range of the "
        f"fitted {fitted.response!r}. {fitted.rule.cause_of_vast or _cause(fitted, x)}"
    )


def _cause(fitted: FittedCall, x: Floats) -> str:
    term = _farthest_term(fitted, x)
    if term is None:
        return (
            "Some calibration rows were missed by that much when they were left out. Look for "
            "outliers and rare levels, or use fewer terms."
        )
    cause = f"These rows lie far out in {term!r}, where the fit rests on few rows or none"
    if fitted.family.link == "Log":
        cause += ", and under the log link the mean grows exponentially there"
    return f"{cause}. Take the log of a skewed predictor, or use fewer terms."


def _farthest_term(fitted: FittedCall, x: Floats) -> str | None:
    """The term in which some rows lie the most standard deviations out, if that is over 3."""
    rows = fitted.cases.rows
    old = rows.matrix[thinned(len(rows), ROWS_JUDGED)]
    spread = old.std(axis=0)
    distances = np.abs(x - old.mean(axis=0)).mean(axis=0) / np.where(spread > 0, spread, np.inf)
    weights = np.where(distances > 3, 1.0, 0.0)
    if fitted.is_linear and (coefficients := fitted.fit.coefficients) is not None:
        # A column matters as far as it moves the mean.
        slopes = np.bincount(coefficients.columns, np.abs(coefficients.values), len(spread))
        weights *= slopes * spread
    if not weights.any():
        return None
    column = int(np.argmax(weights * distances))
    terms = fitted.design.terms
    return next(term.name for term in terms if term.columns.start <= column < term.columns.stop)


# --------------------------------------------------------------------------------------------------
# Words for intervals that the calibration rows were too few for.


@dataclass(frozen=True, eq=False, kw_only=True)
class Shortfall:
    """Some intervals that are unbounded or, if none is, that fell back to the symmetric kind."""

    count: int
    is_unbounded: bool
    kind: str
    # Whether the user named that kind.
    is_named: bool
    alpha: Fraction
    rule: Rule
    # The fewest calibration rows, or other units, that one of them had.
    fewest: int
    units_name: str
    # What was held out to give each its interval, if they are the calibration rows' own.
    held_out: str | None
    # The codes of their groups, if the fit has a `by` column.
    groups: Ints | None
    # Why they are unbounded, if the calibration rows were enough.
    other_cause: str
    # The codes of the classes that are short of rows, if each is covered on its own.
    classes: Ints | None = None

    @classmethod
    def of(
        cls,
        distribution: Distribution,
        cases: Cases,
        bounds: Bounds,
        alpha: Fraction,
        kind: str | None,
    ) -> "Shortfall":
        is_unbounded = bool(bounds.unbounded.any())
        affected = bounds.unbounded if is_unbounded else bounds.fell_back
        available = np.broadcast_to(distribution.atoms.independent, len(affected))
        rows = cases.rows
        classes = None
        if isinstance(distribution, LabelDistribution) and distribution.by_class:
            sizes = distribution.class_sizes.min(axis=0)
            classes = np.flatnonzero(sizes < rows_needed(alpha))
            available = np.full(len(affected), sizes.min())
        unit = "row" if rows.clusters is None else "cluster"
        return cls(
            count=int(affected.sum()),
            is_unbounded=is_unbounded,
            kind=kind or distribution.usual_kind,
            is_named=kind is not None,
            alpha=alpha,
            rule=distribution.rule,
            fewest=int(available[affected].min()),
            units_name=distribution.units_name,
            held_out=unit if distribution.is_held_out else None,
            groups=None if rows.groups is None else np.unique(rows.groups[affected]),
            other_cause=_other_cause(distribution, rows),
            classes=classes,
        )

    def joined(self, other: "Shortfall") -> "Shortfall":
        """The shortfall of two batches of rows together."""
        if self.is_unbounded != other.is_unbounded:
            return self if self.is_unbounded else other
        groups = None
        if self.groups is not None and other.groups is not None:
            groups = np.union1d(self.groups, other.groups)
        worse = self if self.fewest <= other.fewest else other
        return replace(worse, count=self.count + other.count, groups=groups)

    def explain(self, reader: Reader, total: int) -> str:
        """Say what befell these among `total` intervals, why, and what would mend that."""
        needed = self.rule.rows_needed(self.alpha, INTERVALS[self.kind].tails)
        level = percent(float(1 - self.alpha)) + self.rule.describe_level(self.alpha)
        if needed == np.inf:
            return (
                f"No number of rows bounds an interval at level {level}. Lower `rho` or the level."
            )
        if self.fewest >= needed:
            return (
                f"{self.count:,} of {total:,} intervals at level {level} are unbounded: "
                f"{self.other_cause}. {self.rule.remedy_for_unbounded}."
            )

        besides = f" besides the {self.held_out} held out" if self.held_out else ""
        who_has = _who_has(reader, self.groups, self.fewest)
        if self.classes is not None and len(self.classes):
            labels = listing([reader.design.labels[code] for code in self.classes])
            return (
                f"At level {level}, each class needs {needed:,} {self.units_name}, and {labels} "
                f"{'has' if len(self.classes) == 1 else 'have as few as'} {self.fewest:,}. No set "
                "rules such a class out. Add rows, merge it with another, or lower the level."
            )
        need = (
            f"At level {level}, {self.kind} intervals need {needed:,} {self.units_name}, "
            f"and {who_has} {self.fewest:,}{besides}."
        )
        if not self.is_unbounded:
            return (
                f"{need} So both tails share the misses, and one may get them all: the ends come "
                'from the sizes of the scores. interval="symmetric" asks for that.'
            )
        has_labels = reader.family.has_labels
        outcome = "The sets rule out no label" if has_labels else "The bounds are infinite"
        return f"{need} {outcome}. {self._remedies()}."

    def _remedies(self) -> str:
        tails = INTERVALS[self.kind].tails
        # Unless a kind is named, one tail's worth of rows gives a symmetric interval.
        needed_tails = tails if self.is_named else 1
        highest_level = np.floor(1e4 * (1 - needed_tails / (self.fewest + 1)) + 1e-9) / 1e4
        # More rows of the same clusters or levels would not help.
        remedies = ["Add rows" if self.units_name.endswith("rows") else "Add more of them"]
        if highest_level > 0 and not self.rule.describe_level(self.alpha):
            remedies.append(f"lower the level to {highest_level:g} or less")
        if tails == 2 and self.fewest >= self.rule.rows_needed(self.alpha, 1):
            remedies.append('use interval="symmetric"')
        return ", or ".join(remedies)


def _other_cause(distribution: Distribution, rows: Rows) -> str:
    if "sampling" in rows.roles:
        return (
            "their survey weight is too large a share of the calibration rows' total. A row that "
            "has no weight is given the largest"
        )
    if not np.isin(distribution.atoms.own, (0, 1)).all():
        return "the calibration rows overlap them too little, so their own weight is too large"
    return distribution.rule.cause_of_unbounded


def _who_has(reader: Reader, codes: Ints | None, fewest: int) -> str:
    role = reader.roles.get("by")
    if not isinstance(role, ByGroups) or codes is None:
        return "there is" if fewest == 1 else "there are"
    groups = []
    if codes[-1] >= 0:
        groups.append(listing(list(role.levels[codes[codes >= 0]])))
    if codes[0] < 0:
        groups.append("an unseen group")
    verb = "have as few as" if len(codes) > 1 else "has"
    return f"in by={reader.call.by!r}, {' and '.join(groups)} {verb}"


# --------------------------------------------------------------------------------------------------
# Intervals as users get them: with warnings about unbounded ends, and as columns of a table.


def check_interval(distribution: Distribution, interval: str | None) -> str | None:
    """Return the kind of interval that was asked for, if the distribution can give it."""
    if interval is None:
        return None
    check_choice("interval", interval, INTERVALS)
    if distribution.rule.kinds is not None and interval not in distribution.rule.kinds:
        distribution.rule.require_distribution(f"interval={interval!r}")
    return interval


@once_per_fit
def _already_said(fitted: FittedCall) -> set[str]:
    return set()


class IntervalBuilder:
    """Builds the intervals of one level for some batches of rows, and then warns of them all."""

    def __init__(self, fitted: FittedCall, alpha: Fraction, interval: str | None) -> None:
        self.fitted = fitted
        self.alpha = alpha
        self.interval = interval
        self._total = 0
        self._shortfall: Shortfall | None = None
        self._crossed = 0
        self._vast_labels: list[pd.Index] = []
        self._vast_x: list[Floats] = []

    def build(self, distribution: Distribution, cases: Cases) -> Bounds:
        """The intervals of one batch."""
        bounds = distribution.interval(self.alpha, check_interval(distribution, self.interval))
        self._total += len(cases.rows)
        self._crossed += bounds.crossed
        if bounds.fell_back.any() or bounds.unbounded.any():
            found = Shortfall.of(distribution, cases, bounds, self.alpha, self.interval)
            self._shortfall = found if self._shortfall is None else self._shortfall.joined(found)
        return bounds

    def report(self, distribution: Distribution, cases: Cases) -> Bounds:
        """The same for intervals that users will read row by row, of which vast ones are noted."""
        bounds = self.build(distribution, cases)
        vast = vast_rows(self.fitted, bounds)
        if len(vast):
            room = ROWS_JUDGED - sum(map(len, self._vast_x))
            self._vast_labels.append(cases.labels[vast])
            self._vast_x.append(cases.rows.matrix[vast[:room]])
        return bounds

    def warn(self) -> None:
        """Give one warning for each kind of trouble, which counts the rows of every batch."""
        cause = self.fitted.rule.cause_of_crossing
        if self._crossed and cause is not None:
            warn(
                f"The ends of {self._crossed:,} of {self._total:,} intervals crossed, as they can "
                f"where {cause}, and now meet in the middle. Do not rely on those rows."
            )
        if self._shortfall is not None:
            message = self._shortfall.explain(self.fitted.reader, self._total)
            # Intervals that are bounded and valid need explaining only once.
            if self._shortfall.is_unbounded or message not in _already_said(self.fitted):
                warn(message)
            _already_said(self.fitted).add(message)
        if self._vast_labels:
            first, *later = self._vast_labels
            warn_of_vast_intervals(self.fitted, first.append(later), np.vstack(self._vast_x))


def warned_bounds(
    fitted: FittedCall,
    distribution: Distribution,
    cases: Cases,
    alpha: Fraction,
    interval: str | None = None,
) -> Bounds:
    """Build intervals, and warn where the calibration rows were too few for them."""
    builder = IntervalBuilder(fitted, alpha, interval)
    bounds = builder.build(distribution, cases)
    builder.warn()
    return bounds


def reported_bounds(
    fitted: FittedCall,
    distribution: Distribution,
    cases: Cases,
    alpha: Fraction,
    interval: str | None,
) -> Bounds:
    """Intervals that users will read row by row, with a warning also of vast ones."""
    builder = IntervalBuilder(fitted, alpha, interval)
    bounds = builder.report(distribution, cases)
    builder.warn()
    return bounds


def named_levels(level: Any) -> dict[str, Fraction]:
    """The α of one level or of several, by the ending that each gives to its columns."""
    if not pd.api.types.is_list_like(level):
        return {"": miscoverage(level)}
    alphas = [miscoverage(each) for each in level]
    if not alphas:
        raise ConformalError("No level is given. Give one or more, such as [0.8, 0.95].")
    return {"_" + percent(float(1 - alpha), 12).rstrip("%"): alpha for alpha in alphas}


def set_columns(bounds: Bounds, units: Units, ending: str = "") -> dict[str, Floats]:
    """`lower` and `upper`, `size` and `labels`, as far as the sets have them."""
    bounds = units.bounds(bounds)
    columns = {}
    if isinstance(bounds, LabelSets):
        assert units.labels is not None
        columns["labels"] = _likeliest_first(bounds, units.labels)
        columns["size"] = bounds.widths
    else:
        columns["lower"] = units.named(bounds.lower)
        columns["upper"] = units.named(bounds.upper)
        if bounds.discrete:
            columns["size"] = bounds.widths
        if units.labels is not None:
            columns["labels"] = _runs(bounds, units.labels)
    return {name + ending: values for name, values in columns.items()}


def label_members(bounds: Bounds, labels: int) -> Mask:
    """Whether each row's set holds each label."""
    size = len(bounds.lower)
    return np.column_stack([bounds.covers(np.full(size, float(code))) for code in range(labels)])


def _runs(bounds: Bounds, labels: tuple[Any, ...]) -> Floats:
    """For each row, the tuple of the labels from its lower to its upper end."""
    keys = (bounds.lower * len(labels) + bounds.upper).astype(np.intp)
    which, distinct = pd.factorize(keys)
    firsts, lasts = np.divmod(distinct, len(labels))
    runs = (labels[first : last + 1] for first, last in zip(firsts, lasts, strict=True))
    return np.fromiter(runs, dtype=object, count=len(distinct))[which]


def _likeliest_first(sets: LabelSets, labels: tuple[Any, ...]) -> Floats:
    """For each row, the tuple of the labels in its set."""
    is_member = np.take_along_axis(sets.members, sets.order, axis=1)
    codes = np.where(is_member, sets.order, -1)
    # Rows are many and their sets are few, so build each distinct tuple once.
    which = np.zeros(len(codes), dtype=np.intp)
    for column in codes.T:
        which = pd.factorize(which * (len(labels) + 1) + column + 1)[0]
    firsts = np.unique(which, return_index=True)[1]
    tuples = (tuple(labels[code] for code in line if code >= 0) for line in codes[firsts].tolist())
    return np.fromiter(tuples, dtype=object, count=len(firsts))[which]
