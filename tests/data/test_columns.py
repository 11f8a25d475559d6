"""Columns of any type give the result of plain ones, or an error that names the cause."""

import datetime as dt
import io
import pickle
import pickletools
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import conformal_stats as cs
from conformal_stats.data.columns import read_binary, read_column, read_labels
from conformal_stats.data.frames import as_frame, column_values
from conformal_stats.formula import learn_design
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "x": rng.integers(4, 40, 60) / 4,
            "k": rng.integers(1, 5, 60),
            "b": rng.random(60) < 0.5,
            "g": rng.choice(["low", "mid", "top"], 60),
        }
    )
    return frame.assign(y=frame.x + frame.k * frame.b + rng.normal(size=60))


def assert_same(formula, data, plain, plain_formula=None):
    expected = cs.conformal(plain_formula or formula, plain).predict(plain)
    pd.testing.assert_frame_equal(cs.conformal(formula, data).predict(data), expected, rtol=1e-7)


@pytest.mark.parametrize("right", ["x", "center(x)", "bs(x, 4)", "I(x > 5)", "poly(x, 2)", "g"])
def test_rows_with_a_missing_value_are_dropped_and_counted(data, right):
    gappy = data.copy()
    gappy.loc[[2, 9], ["x", "g"]] = None
    fit, complete = cs.conformal(f"y ~ {right}", gappy), gappy.dropna()
    assert fit.nobs == 58
    assert "missing" in str(fit.summary())
    expected = cs.conformal(f"y ~ {right}", complete).predict(complete)
    pd.testing.assert_frame_equal(fit.predict(complete), expected)


def test_centres_come_from_all_rows_and_levels_from_those_kept(data):
    data.loc[data.g == "low", "y"] = np.nan
    design, coded = learn_design("y ~ center(x) + g", data, {})
    assert design.names == ["Intercept", "center(x)", "g[T.top]"]
    np.testing.assert_allclose(coded.x[:, 1], (data.x - data.x.mean())[data.g != "low"])


def test_a_term_may_fill_in_its_own_missing_values(data):
    data["w"] = data.x.mask(data.k == 1)
    assert_same("y ~ w.fillna(0)", data, data.fillna(0), "y ~ w")
    assert cs.conformal("y ~ I(w.fillna(0) + w.fillna(w))", data).nobs == (data.k > 1).sum()


def test_no_complete_row_names_the_empty_column(data):
    with pytest.raises(cs.ConformalError, match=r"No rows.*'note'"):
        cs.conformal("y ~ .", data.assign(note=None))


def test_a_missing_predictor_gives_a_row_of_nan(data):
    fit = cs.conformal("y ~ ns(x, 2) + g + b", data)
    new = pd.DataFrame(
        {"x": [2, None, 3, 4], "g": ["low", "low", None, "top"], "b": [True, True, True, None]},
        index=[7, 7, 8, 8],
    )
    predicted = fit.predict(new)
    assert predicted.index.tolist() == [7, 7, 8, 8]
    assert predicted.isna().all(axis=1).tolist() == [False, True, True, True]
    assert fit.predict({"x": None, "g": np.nan, "b": None}).isna().all(axis=None)


@pytest.mark.parametrize(
    ("term", "value"),
    [("x", np.inf), ("log(x)", 0), ("sqrt(x)", -1), ("ns(log(x), 2)", 0), ("offset(log(x))", 0)],
)
def test_infinite_values_name_the_term_and_the_rows(data, term, value):
    data.index += 100
    fit = cs.conformal(f"y ~ {term}", data)
    data.loc[[103, 107], "x"] = value
    for call in lambda: cs.conformal(f"y ~ {term}", data), lambda: fit.predict(data):
        with pytest.raises(cs.ConformalError, match="rows 103 and 107") as caught:
            call()
        assert term in str(caught.value)


@pytest.mark.parametrize("value", [0, -1, np.inf])
def test_exposure_must_be_positive(data, value):
    data.loc[4, "x"] = value
    with pytest.raises(cs.ConformalError, match=r"exposure='x'.*row 4"):
        cs.conformal("k ~ g", data, family="poisson", exposure="x")


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        *[("x", t) for t in ["Float64", "float32", "double[pyarrow]", object, "Sparse[float]"]],
        *[("k", t) for t in ["Int64", "uint8", "int32[pyarrow]", object, float]],
        *[("b", t) for t in ["boolean", "bool[pyarrow]", object]],
        *[("g", t) for t in [object, "string", "category", pd.ArrowDtype(pa.string())]],
        ("g", pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
        ("x", Decimal),
        ("y", Decimal),
    ],
    ids=str,
)
def test_every_dtype_gives_the_plain_result(data, column, dtype):
    typed = data.copy()
    typed[column] = data[column].map(Decimal) if dtype is Decimal else data[column].astype(dtype)
    formula = "y ~ x + log(x) + factor(k) + I(-k * b) + b + g + x:I(g == 'mid')"
    assert_same(formula, typed, data)
    plain = cs.conformal(formula, data)
    pd.testing.assert_frame_equal(plain.predict(typed), plain.predict(data))
    typed[column] = typed[column].shift()
    assert cs.conformal(formula, typed).nobs == 59


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_do_not_overflow_and_keep_their_spelling(data, dtype):
    data["n"] = (data.k * 100_000).astype(dtype)
    assert_same("y ~ I(n**4) + I(n * n)", data, data.assign(n=data.n.astype(float)))
    assert cs.conformal("y ~ factor(k)", data).params.index[1] == "factor(k)[T.2]"


def test_large_integer_labels_stay_apart(data):
    assert_same("y ~ factor(k)", data.assign(k=data.k + 2**60), data)


TIMES = {
    "datetime": lambda t: t,
    "seconds": lambda t: t.astype("datetime64[s]"),
    "zoned": lambda t: t.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "date": lambda t: t.dt.date,
    "objects": lambda t: t.astype(object),
    "arrow date": lambda t: t.dt.date.astype("date32[pyarrow]"),
    "arrow time": lambda t: t.astype("timestamp[us][pyarrow]"),
    "period": lambda t: t.dt.to_period("D"),
    "duration": lambda t: t - pd.Timestamp(0),
}


@pytest.mark.parametrize("kind", TIMES)
def test_dates_are_days(data, kind):
    days = (18_000 + 4 * data.x).mask(data.index == 3)
    dated = data.assign(t=TIMES[kind](pd.to_datetime(days, unit="D")))
    for formula in "y ~ 0 + t", "y ~ 0 + log(t) + I(t - 17000)":
        assert_same(formula, dated, data.assign(t=days))


def test_times_are_fractions_of_a_day():
    frame = pd.DataFrame({"a": [pd.Timestamp("1970-01-02 06:00")], "b": [dt.time(18)]})
    assert [read_column(frame, name)[0] for name in frame] == [1.25, 0.75]


def test_a_term_sees_dates_in_the_fitted_time_zone(data):
    data["t"] = pd.date_range("2020-01-01", periods=60, freq="7h", tz="Asia/Tokyo")
    fit = cs.conformal("y ~ t.dt.hour + I(t > '2020-01-09')", data)
    plain = data.assign(h=data.t.dt.hour, late=data.t > "2020-01-09")
    expected = cs.conformal("y ~ h + late", plain).predict(plain)
    pd.testing.assert_frame_equal(fit.predict(data.assign(t=data.t.dt.tz_convert("UTC"))), expected)


@pytest.mark.parametrize(
    ("spell", "shown"),
    [
        (lambda x: f"{x:.2f}".replace(".", ","), "1,25"),
        (lambda x: f"${x}", r"\$1.25"),
        (lambda x: f"{x} kg", "1.25 kg"),
        (lambda x: "n/a" if x == 5 else str(x), "n/a"),
        (lambda x: "?" if x == 5 else x, r"\?"),
        (lambda x: f"{2000 + int(4 * x)}-01-31", "2005-01-31"),
    ],
)
def test_numbers_held_as_text_are_an_error(data, spell, shown):
    data["w"] = [spell(1.25 + i % 20 / 4) for i in range(60)]
    with pytest.raises(cs.ConformalError, match=rf"'w'.*'{shown}'.*Convert.*factor\(w\)"):
        cs.conformal("y ~ w", data)
    assert len(cs.conformal("y ~ factor(w)", data).params) == 20


def test_a_few_numbers_held_as_text_are_a_factor(data):
    assert_same("y ~ k", data.astype({"k": str}), data, "y ~ factor(k)")


@pytest.mark.parametrize("mark", ["?", "-", "#DIV/0!", "N.A."])
def test_a_mark_for_a_gap_among_a_few_numbers_gets_a_warning(data, mark):
    data["k"] = data.k.astype(str).mask(data.index < 3, mark)
    with pytest.warns(cs.ConformalWarning, match="'k' is fitted as a factor.*missing value"):
        cs.conformal("y ~ k", data)


def test_a_label_with_a_character_that_does_not_print_gets_a_warning(data):
    data.loc[:2, "g"] = "top\u200b"
    with pytest.warns(cs.ConformalWarning, match="look alike"):
        cs.conformal("y ~ g", data)


def test_new_data_of_another_kind_is_an_error(data):
    fit = cs.conformal("y ~ x", data)
    with pytest.raises(cs.ConformalError, match=r"'x' must hold numbers, but has 'n/a'"):
        fit.predict({"x": ["1.5", "n/a"]})
    with pytest.raises(cs.ConformalError, match="'x' holds dates"):
        fit.predict({"x": pd.Timestamp("2020-01-01")})


@pytest.mark.parametrize("cell", [[1, 2], 1j])
def test_cells_that_are_neither_numbers_nor_labels_are_an_error(data, cell):
    with pytest.raises(cs.ConformalError, match="'w'"):
        cs.conformal("y ~ w", data.assign(w=[cell] * 60))


def test_ordered_categories_get_treatment_contrasts(data):
    ordered = data.assign(g=pd.Categorical(data.g, ["top", "low", "mid"], ordered=True))
    assert cs.conformal("y ~ g", ordered).params.index[1:].tolist() == ["g[T.low]", "g[T.mid]"]
    assert_same("y ~ g", ordered, data)
    expected = cs.conformal("y ~ I(g != 'top')", data).predict(data)
    pd.testing.assert_frame_equal(
        cs.conformal("y ~ I(g >= 'low')", ordered).predict(data), expected
    )


def test_unused_levels_are_dropped_and_new_ones_match_by_label(data):
    fit = cs.conformal("y ~ g", data.assign(g=pd.Categorical(data.g, ["no", "low", "mid", "top"])))
    assert fit.params.index[1:].tolist() == ["g[T.mid]", "g[T.top]"]
    predicted = fit.predict({"g": pd.Categorical(["mid", "top"], ["top", "other", "mid"])})
    np.testing.assert_allclose(predicted["fit"], data.groupby("g").y.mean()[["mid", "top"]])


@pytest.mark.parametrize("twin", ["Top", "top ", "top.", "ｔｏｐ", "top<br>"])
def test_levels_that_look_alike_get_a_warning(data, twin):
    data.loc[:2, "g"] = twin
    with pytest.warns(cs.ConformalWarning, match=f"'top' and '{twin}', which look alike"):
        cs.conformal("y ~ g", data)
    assert len(cs.conformal("y ~ factor(g)", data).params) == 4


def test_a_factor_needs_two_levels(data):
    with pytest.raises(cs.ConformalError, match="'g' has only the level 'low'"):
        cs.conformal("y ~ x + g", data.assign(g="low"))


def test_a_level_lost_to_missing_values_says_so(data):
    data.loc[data.g != "low", "x"] = np.nan
    with pytest.raises(cs.ConformalError, match=r"only the level 'low'.*missing values"):
        cs.conformal("y ~ x + g", data)


@pytest.mark.parametrize("level", ["Top", "top ", "tpo"])
def test_an_unseen_level_is_named_with_its_near_match(data, level):
    with pytest.raises(cs.ConformalError, match=f"'g' has '{level}'.*Did you mean 'top'"):
        cs.conformal("y ~ g", data).predict({"g": ["low", level]})


def test_a_level_wholly_among_the_calibration_rows_is_aliased(data):
    held = (data.g == "top") | (data.index % 2 == 0)
    with pytest.warns(cs.ConformalWarning, match=r"g\[T\.top\]"):
        fit = cs.conformal("y ~ g", data, method="split", calibration=held.to_numpy())
    predicted = fit.predict(data[held], level=0.8)
    baseline = data.y[~held & (data.g == "low")].mean()
    np.testing.assert_allclose(predicted["fit"][data.g == "top"], baseline)
    assert data.y[held].between(predicted["lower"], predicted["upper"]).mean() >= 0.8


@pytest.mark.parametrize(
    "convert",
    [lambda d: d.to_dict("list"), lambda d: d.to_dict("records"), pl.from_pandas, pa.table],
)
def test_other_tables_are_accepted(data, convert):
    assert_same("y ~ x + k + b + g", convert(data), data)


def test_one_row_may_be_a_series_or_a_dict(data):
    fit = cs.conformal("y ~ x + factor(k) + b + g", data)
    expected = fit.predict(data[5:6])
    pd.testing.assert_frame_equal(fit.predict(data.loc[5]), expected)
    np.testing.assert_array_equal(fit.predict(data.loc[5].to_dict()), expected)


@pytest.mark.parametrize("table", [np.ones((3, 2)), "data.csv", [1, 2], {"x": [1], "y": [1, 2]}])
def test_what_is_not_a_table_is_an_error(table):
    with pytest.raises(cs.ConformalError, match="cannot be read as a table"):
        cs.conformal("y ~ x", table)


def test_a_repeated_column_name_is_an_error(data):
    with pytest.raises(cs.ConformalError, match="several columns named 'x'"):
        cs.conformal("y ~ x", data[["y", "x", "x"]])


def test_the_fit_and_the_callers_data_do_not_change_each_other(data):
    def doubled(values):
        values.iloc[:] = values * 2
        return values

    original = data.copy()
    fit = cs.conformal("y ~ doubled(x) + g", data)
    pd.testing.assert_frame_equal(data, original)
    data.loc[:, ["x", "y"]] = 0.0
    expected = cs.conformal("y ~ doubled(x) + g", original)
    pd.testing.assert_frame_equal(fit.predict(), expected.predict())
    pd.testing.assert_frame_equal(fit.update().predict(original), expected.predict(original))


def test_no_new_rows_give_an_empty_frame(data):
    fit = cs.conformal("y ~ bs(x, 4) * b + g + offset(k)", data)
    for new in data[:0], {name: [] for name in data}:
        assert fit.predict(new).columns.tolist() == ["fit", "lower", "upper"]
        assert fit.predict(new).empty


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([True, False], (False, True)),
        ([1.0, 0.0], (0, 1)),
        (["Yes", "no"], ("no", "Yes")),
        (pd.Categorical(["a", "b"], ["b", "unused", "a"]), ("b", "a")),
        (pl.Series(["yes", "no"], dtype=pl.Categorical), ("no", "yes")),
        (pl.Series(["Yes", "no"], dtype=pl.Categorical), ("no", "Yes")),
        (pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])), ("b", "a")),
        (pd.arrays.ArrowExtensionArray(pa.array(["Yes", "no"]).dictionary_encode()), ("no", "Yes")),
    ],
)
def test_the_later_level_is_the_event(values, labels):
    frame = as_frame((pl if isinstance(values, pl.Series) else pd).DataFrame({"y": values}))
    design, coded = learn_design("y ~ 1", frame, {}, response="binary")
    assert design.labels == read_binary(frame, "y", "treatment")[1] == labels
    assert coded.y.tolist() == [1, 0]
    np.testing.assert_array_equal(design.response(frame.reindex([1, 2])), [0, np.nan])


def test_an_arrow_table_keeps_only_an_order_that_pandas_gave_it():
    encoded = pa.table({"y": pa.array(["Yes", "no"]).dictionary_encode()})
    assert read_binary(as_frame(encoded), "y", "treatment")[1] == ("no", "Yes")
    chosen = pa.table(pd.DataFrame({"y": pd.Categorical(["a", "b"], ["b", "a"])}))
    assert read_binary(as_frame(chosen), "y", "treatment")[1] == ("b", "a")


def test_the_array_behind_a_column_is_what_pandas_shows(data):
    frame = data.assign(c=data.g.astype("category"), t=pd.date_range("2020", periods=60, tz="UTC"))
    for name in frame:
        pd.testing.assert_series_equal(
            pd.Series(column_values(frame, name), name=name), frame[name]
        )


def test_one_and_two_are_not_binary():
    with pytest.raises(cs.ConformalError, match="'y' must be binary"):
        cs.conformal("y ~ 1", {"y": [1, 2, 2, 1]}, family="binomial")


def test_group_labels_match_across_dtypes():
    frame = pd.DataFrame({"a": [1, 2], "b": [2.0, 1.0], "c": pd.array([2, None], "Int64")})
    levels = read_labels(frame, "a").categories
    assert levels.get_indexer(read_labels(frame, "b").categories).tolist() == [0, 1]
    assert levels.get_indexer(read_labels(frame, "c").categories).tolist() == [1]


def through_pickle(state):
    stored = pickle.dumps(state)
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert not [word for word in words if word.startswith(("pandas", "pyarrow", "conformal"))]
    return pickle.loads(stored)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 2, -2, name="row"),
        pd.Index(["a", "b", "a", "c"], name="id"),
        pd.Index([3, 3, 1, 2]),
        pd.Index([(1, 2), "a", 3, 4.5], tupleize_cols=False),
        pd.MultiIndex.from_product([["a", "b"], pd.date_range("2020", periods=2)], names=["g", 1]),
        pd.date_range("2020-10-25", periods=4, freq="h", tz="Europe/Paris"),
        pd.date_range("2020", periods=4, tz="UTC"),
        pd.period_range("2020-01", periods=4, freq="M"),
        pd.CategoricalIndex(list("abab"), ["b", "a"]),
        pd.interval_range(0, 4),
    ],
    ids=lambda index: str(index.dtype),
)
def test_packing_keeps_the_index(index):
    frame = pd.DataFrame({"x": np.arange(4.0)}, index=index)
    unpacked = unpack_frame(through_pickle(pack_frame(frame)))
    pd.testing.assert_frame_equal(unpacked, frame, check_freq=False)


def test_packing_keeps_the_design(data):
    gap = data.index == 3
    frame = data.assign(
        **{kind: make(pd.to_datetime(data.k, unit="D").mask(gap)) for kind, make in TIMES.items()},
        big=(data.k + 2**60).astype("Int64").mask(gap),
        flag=data.b.astype("bool[pyarrow]").mask(gap),
        money=data.x.map(Decimal),
        text=data.g.astype("string").mask(gap),
        order=pd.Categorical(data.g, ["top", "mid", "low"], ordered=True),
        bands=pd.cut(data.x, [0, 3, 6, 10]),
    )
    unpacked = unpack_frame(through_pickle(pack_frame(frame)))
    formula = "y ~ . + factor(big) + I(order > 'mid') + zoned.dt.hour"
    design, coded = learn_design(formula, frame, {})
    again, recoded = learn_design(formula, unpacked, {})
    assert again.names == design.names
    np.testing.assert_array_equal(recoded.x, coded.x)


def test_packing_keeps_the_constants():
    constants = {"m": np, "f": np.tanh, "at": [pd.Timestamp("2020")], "s": pd.Series({"a": 1.5})}
    unpacked = unpack_constants(through_pickle(pack_constants(constants)))
    pd.testing.assert_series_equal(unpacked.pop("s"), constants.pop("s"))
    assert unpacked == constants


def saved_with_units(units, rows=60, distinct=60):
    """A CSV file whose second line holds units, as pandas reads it."""
    lines = [f"{1000 + 1.5 * i},{i % distinct}" for i in range(rows)]
    return pd.read_csv(io.StringIO("\n".join(["y,x", units, *lines])))


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ("kg,cm", "'y' must hold numbers, but has 'kg'"),
        # The empty cell drops the row, and leaves its neighbour's column as text.
        ("kg,", "'y' must hold numbers, but has 'kg'"),
        (",cm", "'x' holds numbers as text, since it has 'cm'"),
    ],
)
def test_a_row_of_units_is_named(units, message):
    with pytest.raises(cs.ConformalError, match=message):
        cs.conformal("y ~ x", saved_with_units(units))


def test_a_row_of_units_makes_no_factor_in_silence():
    with pytest.warns(cs.ConformalWarning, match="as a factor, since it has 'cm'"):
        cs.conformal("y ~ x", saved_with_units(",cm", distinct=3))


def test_text_is_found_at_the_end_of_many_numbers():
    data = saved_with_units("0,0", rows=6000).astype({"y": str})
    data.loc[6000, "y"] = "Total"
    with pytest.raises(cs.ConformalError, match="but has 'Total'"):
        cs.conformal("y ~ x", data)
