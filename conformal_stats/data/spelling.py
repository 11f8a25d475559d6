"""Labels that are probably mistakes: numbers held as text, and one word spelt two ways."""

import re
import unicodedata
from typing import Any

import pandas as pd

from conformal_stats.data.levels import MOST_LEVELS, Levels
from conformal_stats.errors import ConformalError, warn

_NUMBER = re.compile(
    r"[\s(<>+−$€£¥₹-]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?(?:[\s)%$€£¥₹-]*|\s[^\d\s]{1,6})",
)
_DATE = re.compile(
    r"\s*(?:\d{1,4}[-/. ](?:\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}|[A-Za-z]{3,9} \d\d?, \d{4}"
    r"|\d\d?:\d\d)(?:[T :].*)?"
)


def odd_label(levels: Levels) -> Any:
    """Return the label that best shows why a column is not numeric."""
    texts = pd.Series([label for label in levels.labels[:MOST_LEVELS] if isinstance(label, str)])
    not_numbers = texts[pd.to_numeric(texts, errors="coerce").isna()]
    if len(not_numbers):
        return not_numbers.iloc[0]
    return texts.iloc[0] if len(texts) else levels.labels[0]


def check_not_numbers(levels: Levels, name: str, text: str) -> None:
    """Refuse many numbers or dates held as text, which would get one dummy each."""
    sample = levels.labels[:: len(levels.labels) // 200 + 1]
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
    """Warn of labels that differ only in case, spaces, a final full stop or Unicode form."""
    if levels.declared or len(levels.labels) > MOST_LEVELS:
        return
    seen: dict[str, Any] = {}
    for label in levels.labels:
        folded = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).rstrip(".")
        first = seen.setdefault(folded, label)
        if first != label:
            warn(
                f"{name!r} has the levels {first!r} and {label!r}, which look alike but are fitted "
                f"apart. Spell them one way, or write factor({text}) if they do differ."
            )
            return
