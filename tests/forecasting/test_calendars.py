"""Seasons on any calendar are those on numbered rows, and forecasts go on with the calendar."""

import re

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs
from conformal_stats.formula import learn_design

OFFSETS = [
    *("15min", "h", "2h", "8h", "D", "2D", "B", "2B", "W-MON", "W-SUN", "2W", "4W", "bh"),
    *("SMS", "SME", "SMS-20", "MS", "ME", "BMS", "BME", "2MS", "WOM-3FRI"),
    *("QS", "QE-NOV", "BQS", "BQE", "6MS", "YS", "YE-JUN", "BYS", "BYE"),
    pd.offsets.LastWeekOfMonth(weekday=1),
    pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"),
    pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri"),
    pd.offsets.CustomBusinessMonthEnd(weekmask="Sun Mon Tue Wed Thu"),
    pd.offsets.BusinessHour(start="07:00", end="18:00"),
    pd.offsets.BusinessHour(start=["08:30", "14:30"], end=["12:30", "18:30"]),
    pd.offsets.CustomBusinessHour(weekmask="1111111", start="07:00", end="18:00"),
]
ZONES = [None, "Europe/London", "America/New_York", "Australia/Sydney", "Etc/GMT-9"]
FITTED = 240
AHEAD = 30
ENDS = ["fit", "lower", "upper", "horizon"]


def draw_calendar(seed):
    """All times of a calendar, the numbers of the fitted ones, and those as they were written."""
    rng = np.random.default_rng(seed)
    offset = OFFSETS[seed % len(OFFSETS)]
    zone = ZONES[rng.integers(len(ZONES))]
    is_yearly = "Y" in str(offset)
    count = 90 if is_yearly else FITTED
    start = pd.Timestamp("1900" if is_yearly or offset == "6MS" else "1975")
    start += pd.Timedelta(days=int(rng.integers(3000)))
    if offset in ("15min", "h"):
        # Their seasons go by the local clock, which parts from their numbers when it changes.
        start = pd.Timestamp("2021-05-03") + pd.Timedelta(hours=int(rng.integers(1000)))
    elif offset == "2h":
        # The local clock lacks 02:00 on some days.
        zone = None
    times = pd.date_range(start, periods=count + AHEAD, freq=offset)
    numbers = np.arange(count)
    if rng.random() < 0.6:
        numbers = np.delete(numbers, rng.choice(numbers[1:-1], count // 20, replace=False))
    written = times[numbers].to_numpy().copy()
    if rng.random() < 0.6:
        # Beside a gap, nothing would tell to which step it belongs.
        row = 1 + rng.choice(np.flatnonzero(numbers[2:] - numbers[:-2] == 2))
        neighbour = times[numbers[row] + rng.choice([-1, 1])]
        shift = (neighbour - times[numbers[row]]) * rng.uniform(0.1, 0.45)
        written[row] += shift.floor("D" if abs(shift).days else "min").to_timedelta64()
    return times.tz_localize(zone), numbers, pd.DatetimeIndex(written).tz_localize(zone)


def assert_same_span(found, expected):
    """Seasons may start at another place in their cycle."""
    residuals = expected - found @ np.linalg.lstsq(found, expected, rcond=None)[0]
    np.testing.assert_allclose(residuals, 0, atol=1e-6)


@pytest.mark.parametrize("seed", range(2 * len(OFFSETS)))
def test_any_calendar_counts_as_numbered_rows_and_goes_on(seed):
    times, numbers, written = draw_calendar(seed)
    future = times[-AHEAD:]
    y = np.random.default_rng(seed).normal(size=len(numbers))
    found, expected = (
        cs.conformal("y ~ 1", {"t": t, "y": y}, time="t").forecast(AHEAD)
        for t in (written, numbers)
    )
    assert found["t"].tolist() == future.tolist()
    pd.testing.assert_frame_equal(found[ENDS], expected[ENDS])
    formula = "~ season(t, 5) + fourier(t, 13.3, 2)"
    designs = []
    for past, new in ((written, future), (numbers, numbers[-1] + np.arange(1, AHEAD + 1))):
        design, coded = learn_design(formula, pd.DataFrame({"t": past}), {}, response=None)
        designs.append(np.vstack([coded.x, design.code(pd.DataFrame({"t": new})).x]))
    assert_same_span(*designs)


def seasonal(count, period):
    rng = np.random.default_rng(3)
    return np.resize(10 * rng.normal(size=period), count) + rng.normal(size=count)


def excel(dates):
    return (dates - pd.Timestamp("1899-12-30")).days


MONTHS = pd.date_range("2001-01-01", periods=132, freq="MS")
YEARS = pd.date_range("2001", periods=264, freq="MS")
DAYS = pd.date_range("2021-02-15", periods=70)
SHIFTS = pd.date_range("2021-02-15", periods=132, freq="8h")
CASES = {
    "Excel's months": (excel(MONTHS), 12),
    "Unix months": ((MONTHS - pd.Timestamp("1970")) // pd.Timedelta(seconds=1), 12),
    "London's months in UTC": (MONTHS.tz_localize("Europe/London").tz_convert("UTC"), 12),
    "London's days in UTC": (DAYS.tz_localize("Europe/London").tz_convert(None), 7),
    "the 1st and the 15th": (pd.date_range("2001", periods=132, freq="SMS"), 24),
    "the 15th and the last": (pd.date_range("2001", periods=132, freq="SME"), 24),
    "working days": (pd.date_range("2001", periods=132, freq="B"), 5),
    "first working days": (pd.date_range("2001", periods=132, freq="BMS"), 12),
    "last working days of quarters": (pd.date_range("1980", periods=132, freq="BQE"), 4),
    "7 to 17": (
        pd.DatetimeIndex(DAYS[:12].repeat(11) + np.tile(range(7, 18), 12) * pd.Timedelta("1h")),
        11,
    ),
    "shifts, with a change of clocks ahead": (SHIFTS.tz_localize("Europe/Paris"), 3),
    "shifts, with a change of clocks behind": (SHIFTS.tz_localize("America/New_York"), 3),
    "May to October": (YEARS[(YEARS.month >= 5) & (YEARS.month <= 10)], 6),
    "fiscal quarters": (pd.period_range("1980Q1", periods=132, freq="Q-MAR"), 4),
}


@pytest.mark.parametrize("name", CASES)
def test_forecasts_are_those_of_numbered_rows(name):
    times, period = CASES[name]
    data = pd.DataFrame({"t": times, "y": seasonal(len(times), period)})
    numbered = data.assign(t=range(len(data)))
    formula = f"y ~ fourier(t, {period}, 1)"
    expected = cs.conformal(formula, numbered[:-12], time="t").forecast(12)
    found = cs.conformal(formula, data[:-12], time="t").forecast(12)
    assert found["t"].tolist() == data["t"][-12:].tolist()
    assert found["horizon"].tolist() == list(range(1, 13))
    # The waves start at another place, and so are scaled a little otherwise.
    np.testing.assert_allclose(
        found["upper"] - found["lower"], expected["upper"] - expected["lower"], rtol=0.02
    )
    by_calendar = cs.conformal("y ~ season(t)", data[:-12]).predict(data[-12:])
    by_number = cs.conformal(f"y ~ season(t, {period})", numbered[:-12]).predict(numbered[-12:])
    pd.testing.assert_frame_equal(by_calendar, by_number)


@pytest.mark.parametrize("days", [14, 25, -1, -14])
def test_a_month_out_of_place_changes_nothing(days):
    data = pd.DataFrame({"t": MONTHS, "y": seasonal(132, 12)})
    moved = data.assign(t=MONTHS.where(np.arange(132) != 50, MONTHS + pd.Timedelta(days=days)))
    for formula in ("y ~ season(t)", "y ~ season(t, 12) + lag(y)"):
        fits = [cs.conformal(formula, each, time="t") for each in (data, moved)]
        pd.testing.assert_frame_equal(*(fit.forecast(3) for fit in fits))


def test_a_forecast_of_opening_hours_can_be_drawn():
    times, period = CASES["7 to 17"]
    fit = cs.conformal("y ~ season(t)", {"t": times, "y": seasonal(132, period)}, time="t")
    assert fit.forecast(1)["t"].item() == pd.Timestamp("2021-02-27 07:00")
    assert fit.plot().get_xlabel() == "t"


def test_seasons_go_by_the_fits_clock_where_closed_days_have_empty_rows():
    data = pd.DataFrame({"t": DAYS, "y": np.nan})
    data.loc[DAYS.day_of_week < 5, "y"] = seasonal(50, 5)
    fits = [cs.conformal("y ~ season(t, 5)", each, time="t") for each in (data, data.dropna())]
    pd.testing.assert_frame_equal(*(fit.forecast(5) for fit in fits))


def test_a_season_of_a_function_of_time_has_its_own_clock():
    data = pd.DataFrame({"t": np.arange(140), "y": seasonal(35, 7).repeat(4)})
    fit = cs.conformal("y ~ season(t // 4, 7)", data, time="t")
    np.testing.assert_allclose(fit.params, cs.conformal("y ~ factor((t // 4) %% 7)", data).params)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            pd.date_range("2020", periods=40, freq="W-MON"),
            pd.date_range("2020", periods=40, freq="W-TUE"),
        ),
        (MONTHS[:40], MONTHS[:40] + pd.Timedelta(days=14)),
        (MONTHS[:40], MONTHS[:40] + pd.offsets.MonthEnd()),
        (MONTHS[:120:3], MONTHS[1:121:3]),
    ],
)
def test_each_series_keeps_its_own_place_in_a_step(first, second):
    parts = [
        pd.DataFrame({"t": t, "y": seasonal(40, 4), "id": i}) for i, t in enumerate([first, second])
    ]
    past = pd.concat(part[:36] for part in parts)
    found = cs.conformal("y ~ season(t, 4)", past, time="t", series="id").forecast(4)
    assert found["t"].tolist() == [*first[36:], *second[36:]]
    np.testing.assert_allclose(found["fit"], np.tile(parts[0]["y"][36:], 2), atol=3)


def test_series_that_look_alike_are_warned_of():
    data = pd.DataFrame(
        {"t": range(40), "y": seasonal(40, 4), "area": ["North "] * 10 + ["North"] * 30}
    )
    with pytest.warns(cs.ConformalWarning, match="'North' and 'North ', which look alike"):
        cs.conformal("y ~ 1", data, time="t", series="area")
    fit = cs.conformal("y ~ 1", data.astype({"area": "category"}), time="t", series="area")
    assert len(fit.forecast(1)) == 2


@pytest.mark.parametrize(
    ("dates", "layout", "kind"),
    [
        *((MONTHS[:30], layout, float) for layout in ("%m.%Y", "%y.%m", "%Y.%m")),
        *((MONTHS[:30], layout, int) for layout in ("%m%Y", "%y%m", "%Y%m")),
        (MONTHS[:12], "%m%Y", int),
        (MONTHS[:30:3] + pd.DateOffset(years=16), "%y%m", int),
        *((DAYS, layout, int) for layout in ("%d%m%Y", "%m%d%Y", "%y%m%d", "%Y%m%d")),
        (DAYS, "%d/%m/%Y", str),
    ],
)
def test_ambiguous_dates_are_refused_with_a_call_that_reads_them(dates, layout, kind):
    data = pd.DataFrame({"t": dates.strftime(layout).map(kind), "y": seasonal(len(dates), 4)})
    for formula, time in (("y ~ 1", "t"), ("y ~ season(t, 4)", None)):
        with pytest.raises(cs.ConformalError, match=r"written as numbers|dayfirst") as refusal:
            cs.conformal(formula, data, time=time)
    call = re.search(r"pandas\.to_datetime\(.*\)", str(refusal.value))[0]
    assert eval(call, {"pandas": pd, "data": data}).tolist() == dates.tolist()
