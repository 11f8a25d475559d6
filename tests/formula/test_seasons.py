"""season() and fourier(), against the calendar and against sines written out."""

import numpy as np
import pandas as pd
import pytest

from conformal_stats import ConformalError
from conformal_stats.formula import learn_design


def columns(term, t, fitted=60):
    """The names of a term's columns, and its values in all rows, learned from the first."""
    data = pd.DataFrame({"t": t, "y": 0.0})
    design, _ = learn_design(f"y ~ 0 + {term}", data[:fitted], {})
    return design.names, design.code(data).x


@pytest.mark.parametrize(
    ("t", "period", "first"),
    [
        (pd.date_range("2001-03-31", periods=90, freq="ME"), 12, "Mar"),
        (pd.period_range("2001Q2", periods=90, freq="Q"), 4, "Q2"),
        (pd.period_range("2001Q2", periods=90, freq="Q").strftime("%Y Q%q"), 4, "Q2"),
        (pd.date_range("2024-03-01", periods=90, tz="America/New_York"), 7, "Fri"),
        (pd.date_range("2024-01-01 05:00", periods=90, freq="h", tz="Asia/Tokyo"), 24, "05:00"),
        (np.round(1949.25 + np.arange(90) / 12, 3), 12, "3"),
    ],
)
def test_a_season_is_the_place_in_the_calendars_cycle(t, period, first):
    names, x = columns("season(t)", t)
    assert len(names) == period
    assert names[x[0].argmax()] == f"season(t)[{first}]"
    np.testing.assert_array_equal(x[period:], x[:-period])


@pytest.mark.parametrize(
    "t", [np.arange(90), 7 + 5 * np.arange(90), pd.date_range("2020", periods=90, freq="W")]
)
def test_a_stated_period_is_in_steps(t):
    names, x = columns("season(t, 5)", t)
    assert len(names) == 5
    np.testing.assert_array_equal(x[5:], x[:-5])


def test_fourier_gives_waves_and_at_most_spans_the_season():
    t = np.arange(90)
    angle = 2 * np.pi * t / 52.18
    waves = [np.cos(angle), np.sin(angle), np.cos(2 * angle), np.sin(2 * angle)]
    np.testing.assert_allclose(
        columns("fourier(t, 52.18, 2)", t)[1], np.transpose(waves), atol=1e-12
    )
    x = columns("fourier(t, 12, 6)", pd.date_range("2001", periods=90, freq="MS"))[1]
    assert x.shape[1] == np.linalg.matrix_rank(x) == 11


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("season(t)", "give a period"),
        ("season(t, 52.18)", "use fourier"),
        ("fourier(t, 12, 7)", "from 1 to 6"),
        ("fourier(t, 0, 1)", "from 2 up"),
    ],
)
def test_a_period_that_cannot_be_used_says_why(term, message):
    with pytest.raises(ConformalError, match=message):
        columns(term, np.arange(90))
