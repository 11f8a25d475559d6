"""Sizes that are refused before anything is allocated."""

from conformal_stats.data.levels import MOST_LEVELS
from conformal_stats.errors import ConformalError

MOST_COLUMNS = MOST_LEVELS
MOST_CELLS = 2 * 10**9
MOST_CHARACTERS = 100_000
MOST_DEPTH = 50
MOST_IN_SEQUENCE = 10**6
# In one interaction. The time to choose its contrasts grows sevenfold with each factor.
MOST_FACTORS = 8
# Of the random effects of one level, and of the columns of all smooths together.
MOST_SLOPES = 20
MOST_SMOOTH_COLUMNS = 1_000


def check_length(formula: str, subject: str) -> None:
    """Refuse a formula that is too long."""
    if len(formula) > MOST_CHARACTERS:
        raise ConformalError(
            f"{subject} has {len(formula):,} characters, and the limit is {MOST_CHARACTERS:,}. "
            "Use fewer terms or shorter column names."
        )


def check_size(rows: int, columns: int, cause: str) -> None:
    """Refuse a design that is too large. `cause` names its widest part and the way out."""
    if columns > MOST_COLUMNS:
        raise ConformalError(
            f"The design needs at least {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            f"{cause}"
        )
    if rows * columns > MOST_CELLS:
        raise ConformalError(
            f"The design needs {rows:,} rows by {columns:,} columns, and the limit is "
            f"{MOST_CELLS:,} cells. Use fewer rows at a time, or fewer columns. {cause}"
        )


def check_smooth_columns(columns: float) -> None:
    """Refuse smooths whose every fit would be slow."""
    if columns > MOST_SMOOTH_COLUMNS:
        raise ConformalError(
            f"The smooths need {columns:,.0f} columns, and the limit is {MOST_SMOOTH_COLUMNS:,}. "
            "Lower k: it only caps how much a curve can bend, and a few dozen is usually ample."
        )
