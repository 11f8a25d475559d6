"""Times of every kind become the steps that a person would count."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest

from conformal_stats import ConformalError, conformal
from conformal_stats.data.clock import Clock, steps_in_tracks, whole_steps
from conformal_stats.data.times import read_times

MONTHS = pd.date_range("2001-01-01", periods=230, freq="MS")
DAYS = pd.date_range("2020-01-01", periods=230)


def times_of(values):
    return read_times(pd.DataFrame({"t": values}), "t")


def steps_of(clock, times):
    return steps_in_tracks(clock.positions(times), np.zeros(len(times), int))


REGULAR = {
    "month starts": (MONTHS, "1 month"),
    "month ends": (MONTHS + pd.offsets.MonthEnd(), "1 month"),
    "last working days": (pd.date_range("2001", periods=230, freq="BME"), "1 month"),
    "zoned months": (MONTHS.tz_localize("Europe/London"), "1 month"),
    "quarters": (pd.period_range("1960Q1", periods=230, freq="Q"), "3 months"),
    "years": (pd.date_range("1800", periods=230, freq="YS"), "1 year"),
    "four weeks": (pd.date_range("2001", periods=230, freq="28D"), "4 weeks"),
    "six weeks": (pd.date_range("2001", periods=230, freq="42D"), "6 weeks"),
    "days across a change of clocks": (DAYS.tz_localize("America/New_York"), "1 day"),
    "hours": (pd.date_range("2020-03-25", periods=230, freq="h", tz="Europe/Paris"), "1 hour"),
    "milliseconds": (pd.date_range("2020", periods=230, freq="ms"), "0.001 seconds"),
    "date objects": (DAYS.date, "1 day"),
    "several zones": (
        [day.tz_convert(f"Etc/GMT+{day.day % 3}") for day in DAYS.tz_localize("UTC")],
        "1 day",
    ),
    "arrow dates": (pd.array(DAYS.date, dtype="date32[pyarrow]"), "1 day"),
    "text": (MONTHS.strftime("%Y-%m-%d"), "1 month"),
    "months as text": (MONTHS.strftime("%Y %b"), "1 month"),
    "months as other text": (MONTHS.strftime("%B %Y"), "1 month"),
    "quarters as text": (
        pd.period_range("1981Q1", periods=230, freq="Q").strftime("%Y Q%q"),
        "3 months",
    ),
    "weeks as text": (
        pd.date_range("2019", periods=230, freq="W-MON").strftime("%G W%V"),
        "1 week",
    ),
    "old periods": (pd.period_range("1500", periods=230, freq="Y"), "1 year"),
    "nanoseconds over centuries": (
        pd.date_range("1700", periods=230, freq="730D").as_unit("ns"),
        "730 days",
    ),
    "categories": (pd.Categorical(MONTHS), "1 month"),
    "durations": (pd.to_timedelta(15 * np.arange(230), unit="min"), "15 minutes"),
    "integers": (1000 + 5 * np.arange(230), "5"),
    "numbers the size of dates": (202001 + np.arange(230), "1"),
    "fractions of a year": (1949 + np.arange(230) / 12, "0.0833333"),
    "rounded fractions": (np.round(1949 + np.arange(230) / 12, 2), "0.083"),
}


@pytest.mark.parametrize("name", REGULAR)
def test_regular_times_count_one_by_one_despite_gaps_and_order(name):
    values, step = REGULAR[name]
    times = times_of(values)
    fitted = np.random.default_rng(1).permutation(np.delete(np.arange(200), [7, 50, 51, 120]))
    clock = Clock.learn(times[fitted], "t")
    assert clock.show_step().startswith(step)
    np.testing.assert_array_equal(steps_of(clock, times[fitted]), fitted)
    following = clock.after(times[[199] * 30], np.arange(1, 31))
    for future in (times[200:], following):
        ahead = clock.positions(future) - clock.positions(times[[199]])
        np.testing.assert_array_equal(whole_steps(ahead), np.arange(1, 31))


def test_uneven_times_each_get_a_step_of_their_own():
    times = times_of(np.cumsum(np.random.default_rng(2).exponential(size=300)))
    clock = Clock.learn(times, "t")
    steps = steps_of(clock, times)
    assert (np.diff(steps) >= 1).all()
    assert np.median(np.diff(steps)) == 1


def test_a_later_day_of_the_last_month_is_not_the_future():
    clock = Clock.learn(times_of(MONTHS[:3]), "t")
    steps = clock.positions(times_of(["2001-03-31", None, "2001-04-30"]))
    np.testing.assert_array_equal(steps, [2, np.nan, 3])


def test_another_zone_is_read_in_the_fitted_one():
    months = MONTHS.tz_localize("Asia/Tokyo")
    clock = Clock.learn(times_of(months[:20]), "t")
    assert clock.positions(times_of(months[20:22].tz_convert("UTC"))).tolist() == [20, 21]


@pytest.mark.parametrize("new", [[2030], MONTHS.tz_localize("UTC")])
def test_times_of_another_kind_are_refused(new):
    with pytest.raises(ConformalError, match="held dates without a time zone"):
        Clock.learn(times_of(MONTHS), "t").positions(times_of(new))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2020", "01/03/2020"], "to_datetime"),
        ([1, np.inf], "infinite in row 1"),
        ([202011, 202012, 202101], "written as numbers"),
        ([20200130, 20200131, 20200201], "written as numbers"),
        ([2019.11, 2019.12, 2020.01], "written as numbers"),
        ([2019.3, 2019.4, 2020.1], "written as numbers"),
        ([201951, 201952, 202001], "written as numbers"),
        ([20193, 20194, 20201], "written as numbers"),
        ([2019123122, 2019123123, 2020010100], "written as numbers"),
        ([3, 3, np.nan], "two distinct times"),
    ],
)
def test_unusable_times_say_why(values, message):
    with pytest.raises(ConformalError, match=message):
        conformal("y ~ 1", {"t": values, "y": np.arange(len(values))}, time="t")


@pytest.mark.parametrize(
    ("fitted", "expected"),
    [
        (["2022-12-28", "2023-01-28", "2023-02-28"], "2023-03-28"),
        (["2022-12-30", "2023-01-30", "2023-02-28"], "2023-03-30"),
        (["2022-12-31", "2023-01-31", "2023-02-28"], "2023-03-31"),
        (["2262-02-01", "2262-03-01", "2262-04-01"], "2262-05-01"),
    ],
)
def test_months_go_on_at_their_usual_day(fitted, expected):
    times = times_of(pd.to_datetime(fitted).as_unit("ns"))
    assert str(Clock.learn(times, "t").after(times[-1:], np.array([1]))[0])[:10] == expected


@pytest.mark.parametrize(
    ("start", "zone"),
    [("2022-09-01 00:00", "America/Santiago"), ("2022-10-27 01:00", "America/New_York")],
)
def test_days_go_on_through_an_hour_that_is_skipped_or_repeated(start, zone):
    times = pd.date_range(start, periods=5).tz_localize(zone)
    following = Clock.learn(times, "t").after(times[[-1] * 10], np.arange(1, 11))
    assert following.date.tolist() == pd.date_range(start, periods=15)[5:].date.tolist()


def test_a_placeholder_in_the_year_9999_is_a_time_like_any_other():
    times = times_of([*DAYS.date[:5], dt.date(9999, 12, 31)])
    assert (
        Clock.learn(times, "t").positions(times)[-1] == (dt.date(9999, 12, 31) - DAYS.date[0]).days
    )


def test_each_series_has_gaps_of_its_own():
    times = times_of([*DAYS[:70:7], *DAYS[3:73:7]])
    assert Clock.learn(times, "t", np.repeat([0, 1], 10)).show_step() == "1 week"


def test_readings_at_about_the_same_hour_count_in_days():
    minutes = np.random.default_rng(4).normal(8 * 60, 40, size=230)
    for days in (DAYS, pd.bdate_range("2020", periods=230)):
        times = times_of(days + pd.to_timedelta(minutes, unit="min"))
        clock = Clock.learn(times, "t")
        np.testing.assert_allclose(clock.positions(times), np.arange(230), atol=1e-6)


@pytest.mark.parametrize("extra", ["2020-02-08", "2020-02-09", "2020-03-28", "2020-03-29"])
def test_a_lone_weekend_day_is_a_step_of_its_own_and_opens_no_other(extra):
    times = pd.bdate_range("2020-01-06", "2020-03-27").union([pd.Timestamp(extra)])
    clock = Clock.learn(times, "t")
    np.testing.assert_array_equal(steps_of(clock, times), np.arange(61))
    following = clock.after(times[[-1] * 6], np.arange(1, 7))
    assert following.tolist() == pd.bdate_range("2020-03-30", periods=6).tolist()
    ahead = clock.positions(following) - clock.positions(times[-1:])
    np.testing.assert_array_equal(whole_steps(ahead), np.arange(1, 7))


@pytest.mark.parametrize("unit", ["D", "h"])
def test_gaps_at_random_close_no_time_of_the_week(unit):
    rng = np.random.default_rng(5)
    for length, kept in [(30, 0.7), (60, 0.5), (400, 0.9), (700, 0.3)] * 5:
        numbers = np.flatnonzero(rng.random(length) < kept)
        times = pd.Timestamp("2020") + pd.to_timedelta(numbers, unit=unit)
        clock = Clock.learn(times, "t")
        np.testing.assert_allclose(
            clock.positions(times) * clock.step, (times - times[0]).total_seconds()
        )


@pytest.mark.parametrize(
    "numbers",
    [np.arange(1701, 1713), [1905, 2005, 2010], 1.2 + np.arange(9), 12000 + 10000 * np.arange(9)],
)
def test_numbers_that_only_look_like_dates_are_taken(numbers):
    fit = conformal("y ~ 1", {"t": numbers, "y": np.arange(len(numbers)) % 2}, time="t")
    assert fit.forecast(1)["t"].item() > numbers[-1]
