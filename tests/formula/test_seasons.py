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


def level_of_each(t):
    names, x = columns("season(t)", t, fitted=len(t))
    return [names[column][len("season(t)[") : -1] for column in x.argmax(axis=1)]


MONDAYS = pd.date_range("2015-01-05", periods=420, freq="W-MON")


@pytest.mark.parametrize(
    "t",
    [MONDAYS, MONDAYS + pd.Timedelta(days=6), MONDAYS.strftime("%G W%V"), MONDAYS.to_period("W")],
)
def test_weeks_are_iso_weeks(t):
    assert level_of_each(t) == [str(min(day.isocalendar().week, 52)) for day in MONDAYS]


@pytest.mark.parametrize("year_end", ["MAR", "JAN", "DEC"])
def test_quarters_have_pandas_labels(year_end):
    t = pd.period_range("2001Q1", periods=12, freq=f"Q-{year_end}")
    assert level_of_each(t) == [str(quarter)[-2:] for quarter in t]


def test_hours_go_by_the_local_clock_through_its_change():
    t = pd.date_range("2021-10-29", periods=120, freq="h", tz="Europe/Paris")
    assert level_of_each(t) == t.strftime("%H:%M").tolist()
    np.testing.assert_array_equal(columns("season(t, 24)", t)[1].argmax(axis=1), t.hour)


def test_shifts_are_named_by_their_start():
    t = pd.date_range("2021-01-04 06:00", periods=30, freq="8h")
    assert level_of_each(t)[:3] == ["06:00", "14:00", "22:00"]


def test_a_week_or_a_year_of_days_keeps_its_meaning_for_working_days():
    days = pd.date_range("2020-01-01", periods=200)
    is_open = days.day_of_week < 5
    for term in ("fourier(t, 365.25, 2)", "fourier(t, 7, 1)"):
        expected = columns(term, days)[1][is_open]
        np.testing.assert_allclose(columns(term, days[is_open])[1], expected, atol=1e-9)


def test_a_year_of_months_keeps_its_meaning_where_winters_are_skipped():
    months = pd.date_range("2001", periods=120, freq="MS")
    is_open = (months.month > 4) & (months.month < 10)
    expected = columns("fourier(t, 12, 2)", months)[1][is_open]
    np.testing.assert_allclose(columns("fourier(t, 12, 2)", months[is_open])[1], expected)
