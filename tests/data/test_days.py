"""Times mean in new rows what they meant in the fitted ones, or are refused."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs
from conformal_stats.data.frames import stack_frames
from conformal_stats.formula import learn_design
from conformal_stats.storage.packing import pack_frame, unpack_frame

# They span a change of the clocks.
ZONED = pd.Series(pd.date_range("2020-03-27", periods=20, freq="7h", tz="Europe/Paris"))
NAIVE = ZONED.dt.tz_localize(None)
MONTHS = pd.Series(pd.period_range("2020-01", periods=20, freq="M"))
DURATIONS = NAIVE - NAIVE[0]


def learn(term, times):
    return learn_design(f"~ 0 + {term}", pd.DataFrame({"t": times}), {}, response=None)


@pytest.mark.parametrize("dtype", [object, "timestamp[us, tz=Europe/Paris][pyarrow]"])
def test_zoned_times_keep_their_zone_in_any_dtype(dtype):
    frame = pd.DataFrame({"t": ZONED.astype(dtype)})
    for times in frame.t, unpack_frame(pack_frame(frame)).t:
        design, coded = learn("t.dt.hour", times)
        np.testing.assert_array_equal(coded.x[:, 0], ZONED.dt.hour)
        elsewhere = pd.DataFrame({"t": ZONED.dt.tz_convert("Asia/Tokyo")})
        np.testing.assert_array_equal(design.code(elsewhere).x, coded.x)


def test_rows_that_are_stacked_under_the_data_take_its_zone_and_order():
    sizes = pd.Categorical(np.resize(["small", "large"], 20), ["small", "large"], ordered=True)
    data = pd.DataFrame({"t": ZONED, "size": sizes})
    more = pd.DataFrame({"t": ZONED.dt.tz_convert("Asia/Tokyo"), "size": np.asarray(sizes)})
    pd.testing.assert_frame_equal(stack_frames(data, more), pd.concat([data, data]))


def test_several_zones_have_days_but_no_one_hour():
    offsets = [dt.datetime.fromisoformat(time.isoformat()) for time in ZONED]
    mixed = pd.Series(offsets, dtype=object)
    np.testing.assert_allclose(learn("ns(t, 2)", mixed)[1].x, learn("ns(t, 2)", ZONED)[1].x)
    with pytest.raises(cs.ConformalError, match="several time zones"):
        learn("t.dt.hour", mixed)
    with pytest.raises(cs.ConformalError, match="zone in some rows and none in others"):
        learn("t", pd.concat([ZONED, NAIVE]))


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        (ZONED, NAIVE, "no time zone, but was in Europe/Paris"),
        (ZONED, NAIVE.dt.date, "no time zone"),
        (NAIVE, ZONED, "had none when fitted"),
        (NAIVE, ZONED.astype(object), "had none when fitted"),
        (NAIVE, [2020], "held dates.*number 2020"),
        (NAIVE, pd.Categorical([2020]), "held dates.*number 2020"),
        (NAIVE, DURATIONS, "holds durations, but held dates"),
        (MONTHS, [2020], "held periods.*number 2020"),
        (MONTHS, ["2020-01"], "held periods.*'2020-01'"),
        (MONTHS, MONTHS.dt.asfreq("Q"), "another length"),
        (DURATIONS, [3], "held durations.*number 3"),
        ([dt.time(9), dt.time(17)], [9], "held times of day.*number 9"),
        ([2019, 2020], MONTHS, "holds periods, but held numbers"),
    ],
)
def test_times_of_another_kind_are_an_error(fitted, new, message):
    design, _ = learn("t", fitted)
    with pytest.raises(cs.ConformalError, match=message):
        design.code(pd.DataFrame({"t": new}))


@pytest.mark.parametrize("gap", [None, np.nan, pd.NaT])
def test_a_missing_time_may_be_of_any_kind(gap):
    design, _ = learn("t", ZONED)
    assert not design.code(pd.DataFrame({"t": [gap]})).complete.any()


def test_a_term_sees_periods():
    _, coded = learn("t.dt.month + as.numeric(t > '2020-06') + I(t - t.min())", MONTHS)
    days = (MONTHS.dt.start_time - MONTHS[0].start_time).dt.days
    np.testing.assert_array_equal(coded.x, np.c_[MONTHS.dt.month, MONTHS.index > 5, days])
