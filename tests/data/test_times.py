"""Times of every kind become the steps that a person would count."""

import numpy as np
import pandas as pd
import pytest

from conformal_stats import ConformalError
from conformal_stats.data.times_before import Clock, read_times

MONTHS = pd.date_range("2001-01-01", periods=230, freq="MS")
DAYS = pd.date_range("2020-01-01", periods=230)


def times_of(values):
    return read_times(pd.DataFrame({"t": values}), "t")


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
    np.testing.assert_array_equal(clock.steps(times[fitted]), fitted)
    np.testing.assert_array_equal(clock.steps(times[200:]), np.arange(200, 230))
    np.testing.assert_array_equal(clock.steps(times[[215]]), [215])
    np.testing.assert_array_equal(clock.steps(clock.future(30)), np.arange(200, 230))


def test_uneven_times_each_get_a_step_of_their_own():
    times = times_of(np.cumsum(np.random.default_rng(2).exponential(size=300)))
    clock = Clock.learn(times, "t")
    steps = clock.steps(times)
    assert (np.diff(steps) >= 1).all()
    assert np.median(np.diff(steps)) == 1
    assert clock.steps(times[-1:] + 1e-3)[0] == steps[-1] + 1


def test_a_later_day_of_the_last_month_is_not_the_future():
    clock = Clock.learn(times_of(MONTHS[:3]), "t")
    steps = clock.steps(times_of(["2001-03-31", None, "2001-04-30"]))
    np.testing.assert_array_equal(steps, [2, np.nan, 3])


def test_another_zone_is_read_in_the_fitted_one():
    months = MONTHS.tz_localize("Asia/Tokyo")
    clock = Clock.learn(times_of(months[:20]), "t")
    assert clock.steps(times_of(months[20:22].tz_convert("UTC"))).tolist() == [20, 21]


@pytest.mark.parametrize("new", [[2030], MONTHS.tz_localize("UTC")])
def test_times_of_another_kind_are_refused(new):
    with pytest.raises(ConformalError, match="held dates without a time zone"):
        Clock.learn(times_of(MONTHS), "t").steps(times_of(new))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2020", "01/03/2020"], "to_datetime"),
        ([1, np.inf], "infinite in row 1"),
        ([202011, 202012, 202101], 'format="%Y%m"'),
        ([20200130, 20200131, 20200201], 'format="%Y%m%d"'),
        ([3, 3, np.nan], "two distinct times"),
    ],
)
def test_unusable_times_say_why(values, message):
    with pytest.raises(ConformalError, match=message):
        Clock.learn(times_of(values), "t")
