"""Words for intervals that the calibration rows were too few for."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Ints
from conformal_stats.core.distribution.labels import LabelDistribution
from conformal_stats.core.distribution.numbers import Bounds, Distribution
from conformal_stats.core.distribution.rank_rule import Rule
from conformal_stats.core.ranks import INTERVALS, rows_needed
from conformal_stats.core.rows import Rows
from conformal_stats.display.numbers import percent
from conformal_stats.errors import listing
from conformal_stats.reading.cases import Cases
from conformal_stats.reading.reader import Reader
from conformal_stats.reading.roles import ByGroups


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
        who_has = _who_has(reader, self.groups)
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
        remedies = ["Add rows"]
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


def _who_has(reader: Reader, codes: Ints | None) -> str:
    role = reader.roles.get("by")
    if not isinstance(role, ByGroups) or codes is None:
        return "there are"
    groups = []
    if codes[-1] >= 0:
        groups.append(listing(list(role.levels[codes[codes >= 0]])))
    if codes[0] < 0:
        groups.append("an unseen group")
    verb = "have as few as" if len(codes) > 1 else "has"
    return f"in by={reader.call.by!r}, {' and '.join(groups)} {verb}"
