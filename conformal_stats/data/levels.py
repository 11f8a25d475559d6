"""Factors: values as codes into a list of labels, and labels that are probably mistakes."""

import datetime as dt
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Ints, Mask, Picks, thinned
from conformal_stats.errors import ConformalError, did_you_mean, listing, warn

# --------------------------------------------------------------------------------------------------
# Factors: values as codes into a list of labels.

# No design holds a factor of more levels, so they are not sorted or compared.
MOST_LEVELS = 5_000
_UNSEEN = -2


class UnseenLevelError(ConformalError):
    """Some rows have a label that is not a known level. `fault` says which, and `rows` where."""

    def __init__(self, fault: str, rows: Mask) -> None:
        super().__init__(f"{fault} Correct the value, or leave out such rows.")
        self.fault = fault
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fault, self.rows)


@dataclass(frozen=True, eq=False)
class Levels:
    """A factor: its labels, and for each row a code, which is −1 where the value is missing."""

    codes: Ints
    labels: list[Any]
    # The user asked for a factor, so labels that look like numbers are no mistake.
    declared: bool = False
    ordered: bool = False
    contrast: Any = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Picks) -> "Levels":
        return replace(self, codes=self.codes[rows])

    def __array__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("factor() must be outermost. Inside a term, use the column itself")

    @property
    def is_boolean(self) -> bool:
        return bool(self.labels) and all(isinstance(label, bool) for label in self.labels)

    def spread(self, values: Any, missing: Any, dtype: Any) -> Any:
        """Turn one value per label into one per row."""
        return np.fromiter([*values, missing], dtype)[self.codes]

    def used(self) -> "Levels":
        """Drop the labels that no row has."""
        # The last entry is for the missing values.
        seen = np.zeros(len(self.labels) + 1, bool)
        seen[self.codes] = True
        if seen[:-1].all():
            return self
        return self.matched([self.labels[i] for i in np.flatnonzero(seen[:-1])])

    def positions_in(self, labels: Sequence[Any], unseen: int) -> Ints:
        """Return each row's place among other labels: −1 if it is missing, or else `unseen`."""
        position = {label: i for i, label in enumerate(labels)}
        places = [position.get(label, unseen) for label in self.labels]
        return self.spread(places, missing=-1, dtype=np.intp)

    def matched(self, labels: Sequence[Any], name: str = "") -> "Levels":
        """Code the rows against other labels, by value. A row with none of them is an error."""
        codes = self.positions_in(labels, unseen=_UNSEEN)
        if codes.min(initial=0) == _UNSEEN:
            rows = codes == _UNSEEN
            unseen = [self.labels[i] for i in pd.unique(self.codes[rows])]
            raise UnseenLevelError(
                f"{repr(name) if name else 'it'} has {listing(unseen)}, not among its known levels "
                f"{listing(labels, most=10)}.{did_you_mean(unseen[0], labels)}",
                rows,
            )
        return replace(self, codes=codes, labels=list(labels))

    def categorical(self) -> pd.Categorical:
        # Object labels are compared by value, so that 1, 1.0 and True find each other.
        labels = pd.Index(self.labels, dtype=object, tupleize_cols=False)
        return pd.Categorical.from_codes(self.codes, labels, ordered=self.ordered)


def bare_array(values: Any) -> Any:
    """Return the array inside a Series, with an Arrow dictionary as a Categorical."""
    if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.name.startswith("dictionary"):
        return sort_categories(pd.array(values).__arrow_array__().to_pandas().array)
    if isinstance(values, pd.Series):
        return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    return values


def sort_categories(values: pd.Categorical) -> pd.Categorical:
    """Put categories that have no order in the order of plain text.

    Arrow and polars list them as they first appear, which must not pick a baseline or an event.
    """
    if values.ordered:
        return values
    labels = _plain(values.categories)
    order = sorted(range(len(labels)), key=lambda position: _sort_key(labels[position]))
    return values.reorder_categories(values.categories[order])


def as_levels(values: Any) -> Levels:
    """Read any array as a factor: categories in their own order, other values sorted."""
    if isinstance(values, Levels):
        return values
    values = bare_array(values)
    if isinstance(values, pd.Categorical):
        return Levels(
            values.codes, _plain(values.categories), declared=True, ordered=bool(values.ordered)
        )
    if isinstance(values.dtype, pd.StringDtype):
        codes, distinct = values.factorize()
        found = Levels(codes, distinct.tolist())
    else:
        codes, distinct = pd.factorize(values)
        index = pd.Index(distinct, dtype=distinct.dtype, tupleize_cols=False)
        found = Levels(codes, _plain(index))
    # So many levels are never coded, and sorting them would hold up the refusal.
    if len(distinct) > MOST_LEVELS:
        return found
    # Arrow keeps NaN apart from its nulls.
    labels = sorted({label for label in found.labels if label == label}, key=_sort_key)
    return Levels(found.positions_in(labels, unseen=-1), labels)


def _plain(labels: pd.Index) -> list[Any]:
    """Spell each label one way, whatever type of column it came from."""
    return [
        label if type(label) in (str, int) else _plain_label(label) for label in labels.tolist()
    ]


def _plain_label(label: Any) -> Any:
    if isinstance(label, dt.date | np.datetime64):
        return pd.Timestamp(label)
    if isinstance(label, np.timedelta64):
        return pd.Timedelta(label)
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float | Decimal):
        number = float(label)
        return int(label) if number.is_integer() and abs(number) < 2**63 else number
    return label


@lru_cache(maxsize=1024, typed=True)
def _sort_key(label: Any) -> tuple[Any, ...]:
    """Sort text as a dictionary does, and R in most locales: 'no' comes before 'Yes'.

    Numbers come first, then intervals and durations, and then text.
    """
    if isinstance(label, Real):
        return 0, label
    if isinstance(label, pd.Interval | dt.timedelta):
        return 1, type(label).__name__, label
    text = unicodedata.normalize("NFD", str(label))
    without_accents = "".join(letter for letter in text if not unicodedata.combining(letter))
    return 2, without_accents.casefold(), text.swapcase()


# --------------------------------------------------------------------------------------------------
# Labels that are probably mistakes: numbers held as text, and one word spelt two ways.

_NUMBER = re.compile(
    r"[\s(<>+−$€£¥₹-]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?(?:[\s)%$€£¥₹-]*|\s[^\d\s]{1,6})",
)
_DATE = re.compile(
    r"\s*(?:\d{1,4}[-/. ](?:\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?, \d{4}"
    r"|\d\d?:\d\d)(?:[T :].*)?"
)
_MISSING = re.compile(r"\s*(?:[-–—.?*]*|n/?\.?a\.?|nan|null|missing|#.*)\s*", re.IGNORECASE)
# Colour codes, HTML tags, and characters that do not print.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?[a-z]+\s*/?>|[\0\u200b\ufeff\xad]")


def looks_like_number(label: Any) -> bool:
    """Tell whether a label is a number as people write it, such as '1,250.50' or '$3'."""
    return bool(_NUMBER.fullmatch(str(label)[:60]))


def _is_number_or_date(text: str) -> bool:
    return looks_like_number(text) or bool(_DATE.fullmatch(text[:60]))


def odd_label(levels: Levels) -> str | None:
    """Return the text that best shows why a column is not numeric, unless all text is numbers.

    It may be in a row that was dropped, as a row of units is for its empty cells.
    """
    for labels in (levels.used().labels, levels.labels):
        texts = pd.Series([label for label in labels if isinstance(label, str)], dtype=object)
        odd = texts[pd.to_numeric(texts, errors="coerce").isna()].tolist()
        if odd:
            return min(odd[:MOST_LEVELS], key=_is_number_or_date)
    return None


def check_not_numbers(levels: Levels, name: str, text: str) -> None:
    """Refuse many numbers or dates held as text, which would get one dummy each."""
    labels = levels.used().labels
    sample = labels[thinned(len(labels), 200)]
    mostly_distinct = 2 * len(labels) > len(levels)
    many = 5 if mostly_distinct else 11
    if levels.declared or len(sample) < many:
        return
    for pattern, noun, remedy in (
        (_DATE, "dates", "to_datetime"),
        (_NUMBER, "numbers", "to_numeric"),
    ):
        alike = sum(bool(pattern.fullmatch(str(label)[:60])) for label in sample)
        if alike >= many and 2 * alike > len(sample):
            odd = odd_label(levels)
            is_alike = odd is None or _is_number_or_date(odd)
            example = f"such as {odd or sample[0]!r}" if is_alike else f"since it has {odd!r}"
            action = "Convert it" if is_alike else "Correct or drop such cells. Convert it"
            raise ConformalError(
                f"{name!r} holds {noun} as text, {example}, and would get a column for each of its "
                f"{len(labels):,} values. {action}, as with pandas.{remedy}, or write "
                f"factor({text}) if they are categories."
            )


def warn_of_lookalikes(levels: Levels, name: str, text: str | None = None) -> None:
    """Warn of labels that differ only in case, spaces, markup, a full stop or Unicode form.

    `text` is the column as a formula has it, if one does.
    """
    if levels.declared or len(levels.labels) > MOST_LEVELS:
        return
    remedy = f"write factor({text})" if text else 'convert the column with .astype("category")'
    seen: dict[str, Any] = {}
    for label in levels.labels:
        first = seen.setdefault(_folded(label), label)
        if first != label:
            warn(
                f"{name!r} has the levels {first!r} and {label!r}, which look alike but are fitted "
                f"apart. Spell them one way, or {remedy} if they do differ."
            )
            return


def _folded(label: Any) -> str:
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", str(label)).casefold())
    return " ".join(text.split()).rstrip(".")


def warn_of_text_among_numbers(levels: Levels, name: str, text: str) -> None:
    """Warn of numbers that have become a factor through a mark for a gap, or a dropped row."""
    if levels.declared or len(levels.labels) > MOST_LEVELS:
        return
    used = levels.used().labels
    dropped = set(levels.labels).difference(used)
    marks = [label for label in used if _MISSING.fullmatch(str(label))]
    others = [label for label in used if label not in marks]
    marks += [label for label in levels.labels if label in dropped and not looks_like_number(label)]
    if marks and others and all(map(looks_like_number, others)):
        warn(
            f"{name!r} is fitted as a factor, since it has {marks[0]!r} among its numbers. If that "
            "is a unit or a missing value, convert it with pandas.to_numeric(values, "
            f"errors='coerce'). If they are categories, write factor({text})."
        )
