"""Labels that are probably mistakes: numbers held as text, and one word spelt two ways."""

import re
import unicodedata
from typing import Any

import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.data.levels import MOST_LEVELS, Levels
from conformal_stats.errors import ConformalError, warn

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


def odd_label(levels: Levels) -> Any:
    """Return the label that best shows why a column is not numeric."""
    texts = pd.Series([label for label in levels.labels[:MOST_LEVELS] if isinstance(label, str)])
    not_numbers = texts[pd.to_numeric(texts, errors="coerce").isna()]
    if len(not_numbers):
        return not_numbers.iloc[0]
    return texts.iloc[0] if len(texts) else levels.labels[0]


def check_not_numbers(levels: Levels, name: str, text: str) -> None:
    """Refuse many numbers or dates held as text, which would get one dummy each."""
    sample = levels.labels[thinned(len(levels.labels), 200)]
    mostly_distinct = 2 * len(levels.labels) > len(levels)
    many = 5 if mostly_distinct else 11
    if levels.declared or len(sample) < many:
        return
    for pattern, noun, remedy in (
        (_DATE, "dates", "to_datetime"),
        (_NUMBER, "numbers", "to_numeric"),
    ):
        alike = sum(bool(pattern.fullmatch(str(label)[:60])) for label in sample)
        if alike >= many and 2 * alike > len(sample):
            raise ConformalError(
                f"{name!r} holds {noun} as text, such as {odd_label(levels)!r}, and would get a "
                f"column for each of its {len(levels.labels):,} values. Convert it, as with "
                f"pandas.{remedy}, or write factor({text}) if they are categories."
            )


def warn_of_lookalikes(levels: Levels, name: str, text: str) -> None:
    """Warn of labels that differ only in case, spaces, markup, a full stop or Unicode form."""
    if levels.declared or len(levels.labels) > MOST_LEVELS:
        return
    seen: dict[str, Any] = {}
    for label in levels.labels:
        first = seen.setdefault(_folded(label), label)
        if first != label:
            warn(
                f"{name!r} has the levels {first!r} and {label!r}, which look alike but are fitted "
                f"apart. Spell them one way, or write factor({text}) if they do differ."
            )
            return


def _folded(label: Any) -> str:
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", str(label)).casefold())
    return " ".join(text.split()).rstrip(".")


def warn_of_missing_marks(levels: Levels, name: str, text: str) -> None:
    """Warn of numbers that have become a factor through a mark for a gap, such as '?'."""
    if levels.declared or len(levels.labels) > MOST_LEVELS:
        return
    marks = [label for label in levels.labels if _MISSING.fullmatch(str(label))]
    others = [label for label in levels.labels if label not in marks]
    if marks and others and all(map(looks_like_number, others)):
        warn(
            f"{name!r} is fitted as a factor, since it has {marks[0]!r} among its numbers. If that "
            "marks a missing value, convert it with pandas.to_numeric(values, errors='coerce'). "
            f"If they are categories, write factor({text})."
        )
