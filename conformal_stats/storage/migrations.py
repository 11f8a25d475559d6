"""Steps that bring a stored state from each earlier format to the next."""

import datetime
import importlib
import sys
from collections.abc import Callable, Collection
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.data.clock import Clock, Even, Months, whole_steps
from conformal_stats.data.columns import read_labels
from conformal_stats.data.times import DAY, HOUR, as_times
from conformal_stats.formula.known import FACTOR_MAKERS, KNOWN, LEARNERS
from conformal_stats.formula.tree import CLOSER_OF, Token, quote, tokenize
from conformal_stats.storage.packing import State, pack_frame, unpack_frame

# --------------------------------------------------------------------------------------------------
# Formulas of earlier formats, rewritten so that they keep their meaning under today's rules.

_ARITHMETIC = {"+", "-", "*", "/", "//", "%%", "%/%"}
_LOOSER = {",", "=", "<", ">", "<=", ">=", "==", "!=", "&", "&&", "|", "||", "!", "%in%"}
_READ_PERIODS_ALIKE = {*FACTOR_MAKERS, *LEARNERS, "as.numeric"}
_KEYWORDS = {"and", "or", "not", "if", "else", "in"}


def in_todays_syntax(
    formulas: dict[str, str], constants: State, data: State
) -> tuple[dict[str, str], State]:
    """Rewrite some formulas, and the packed constants that they share."""
    # Any function of the caller's hid ours. Under another name, it still does.
    hidden = {name for name, packed in constants.items() if _hides_ours(name, packed[1])}
    columns = zip(data["names"], data["columns"], strict=True)
    periods = {str(name) for name, column in columns if column[0] == "period"}
    rewritten = {key: _rewritten(text, hidden, periods) for key, text in formulas.items()}
    renamed = {f"{name}_" if name in hidden else name: each for name, each in constants.items()}
    return rewritten, renamed


def with_patsys_te(formula: str) -> str:
    """Up to format 2, te() was the plain product of its arguments, as it still is of matrices."""
    tokens = tokenize(formula)
    insertions = []
    for place, token in enumerate(tokens[:-3]):
        is_call = token.text == "te" and tokens[place + 1].text == "("
        if is_call and tokens[place + 2].text not in ("cr", "cc", "bs", "ns"):
            ends = (each for each in tokens[place + 2 :] if each.depth <= token.depth + 1)
            end = next(each for each in ends if each.depth == token.depth or each.text == ",")
            insertions += [(tokens[place + 2].start, "np.c_["), (end.start, "]")]
    for position, text in sorted(insertions, reverse=True):
        formula = formula[:position] + text + formula[position:]
    return formula


def _hides_ours(name: str, value: Any) -> bool:
    return name in KNOWN and callable(value) and value is not getattr(np, name, None)


def _rewritten(formula: str, hidden: Collection[str], periods: Collection[str]) -> str:
    tokens = tokenize(formula)
    words = [token.text for token in tokens]
    for place, token in enumerate(tokens):
        calls = _calls_around(tokens, place)
        is_called = words[place + 1 : place + 2] == ["("]
        if is_called and token.text in hidden:
            words[place] = words[place].replace(token.text, f"{token.text}_")
        elif token.is_name and (is_called or (calls and calls[0] not in _READ_PERIODS_ALIKE)):
            words[place] = words[place].replace(token.text, _in_days(token, periods))
        elif calls and token.text == "%in%":
            # It bound more loosely than arithmetic.
            for operand in (_operand(tokens, place, -1), _operand(tokens, place, 1)):
                if any(tokens[each].text in _ARITHMETIC for each in operand):
                    words[min(operand)] = f"({words[min(operand)]}"
                    words[max(operand)] += ")"
    starts = [0, *(token.end for token in tokens)]
    gaps = [formula[start : token.start] for start, token in zip(starts, tokens, strict=False)]
    return "".join(gap + word for gap, word in zip(gaps, words, strict=True))


def _in_days(token: Token, periods: Collection[str]) -> str:
    """A term saw periods as days."""
    if token.name in periods:
        return f"as.numeric({quote(token.name)})"
    owner, dot, method = token.text.partition(".")
    return f"as.numeric({owner}){dot}{method}" if owner in periods else token.text


def _calls_around(tokens: list[Token], place: int) -> list[str]:
    """The functions whose brackets enclose a token, from the innermost out."""
    calls = []
    depth = tokens[place].depth
    for earlier in reversed(range(1, place)):
        if tokens[earlier].text in CLOSER_OF and tokens[earlier].depth < depth:
            depth = tokens[earlier].depth
            if tokens[earlier - 1].is_name:
                calls.append(tokens[earlier - 1].text)
    return calls


def _operand(tokens: list[Token], operator: int, step: int) -> list[int]:
    """The places of the tokens on one side of an operator, as far as its operand went."""
    depth = tokens[operator].depth
    places = []
    place = operator + step
    while tokens[place].depth >= depth:
        if tokens[place].depth == depth and tokens[place].text in _LOOSER | _KEYWORDS:
            break
        places.append(place)
        place += step
    return places


# --------------------------------------------------------------------------------------------------
# Rows of format 2, whose design ended with a dummy for each level of each `(1 | g)`.


def with_level_codes(cases: State, design: Any) -> State:
    """Turn the dummies into codes. `design` is the fit's, as it has been learned again."""
    if not design.groupings:
        return cases
    x = cases["rows"]["x"]
    ends = np.cumsum([len(design.names), *(len(each.cells) for each in design.groupings)])
    fixed, *dummies, _ = np.hsplit(x, ends)
    levels = np.transpose([np.where(each.any(axis=1), each.argmax(axis=1), -1) for each in dummies])
    roles = cases["roles"] | {"levels": levels, "slopes": np.ones(levels.shape)}
    return cases | {"rows": cases["rows"] | {"x": fixed}, "roles": roles}


# --------------------------------------------------------------------------------------------------
# Future rows of format 2, which counted steps on one clock for all rows, and had no tracks.


def with_tracks(cases: State, calibration: Any) -> State:
    """Give rows their track and step. `calibration` is the fit's, as it has been learned again."""
    if "times" not in cases["roles"]:
        return cases
    cells = calibration.cells
    times = np.unique(cells.times)
    positions = times[-1] + cases["roles"]["times"] - whole_steps(np.diff(times)).sum()
    # A unit is known by the columns that never change within one.
    x = cells.rows.x
    last = cells.last_of(cells.rows.roles["tracks"])
    is_label = (x == x[cells.starts[last]]).all(axis=0)
    last_cells = {x[cells.starts[cell], is_label].tobytes(): cell for cell in np.unique(last)}
    labels = cases["rows"]["x"][:, is_label]
    ends = np.array([last_cells.get(label.tobytes(), last[0]) for label in labels], dtype=np.intp)
    roles = {
        "times": positions,
        "steps": cells.steps[ends] + whole_steps(positions - cells.times[ends]),
        "tracks": cells.tracks[ends],
    }
    return cases | {"roles": cases["roles"] | roles}


# --------------------------------------------------------------------------------------------------
# The kinds of stored result whose numbers have changed, as the changelog lists them.

_COUNTS = ("poisson", "quasipoisson", "negative_binomial")
_CENSORED = ("weibull", "lognormal", "cox")
_AMOUNTS = ("gamma", "inverse_gaussian", "tweedie")


def changes_since_format_2(state: State, call: State | None) -> list[str]:
    """A sentence for each change that touches a result in format 2, with the call that it holds."""
    if call is None:
        return []
    arguments = call["arguments"]
    family = call["family"]["name"]
    words = [token.text for token in tokenize(call["formula"])]
    has_levels = ("(", "1", "|") in zip(words, words[1:], words[2:], strict=False)
    has_smooths = ("s", "(") in pairwise(words)
    applies = {
        "Forecasts now come from a working model whose level and coefficients move, in which "
        "each unit of a panel has its own level, and all horizons share their calibration.": (
            arguments.get("time") is not None
        ),
        "Tweedie amounts now have a two-part working law, whose default method is cv+.": (
            family == "tweedie" and arguments["score"] in (None, "quantile")
        ),
        "A Tweedie amount's variance now grows in proportion to its exposure.": (
            family == "tweedie" and arguments["exposure"] is not None
        ),
        "Standard errors under `cluster` now have a correction for few clusters.": (
            arguments.get("cluster") is not None and not arguments.get("inference")
        ),
        "The standard errors of a quasibinomial fit now allow for its trials.": (
            family == "quasibinomial" or "X2" in str(arguments.get("inference"))
        )
        and (arguments.get("trials") is not None or call["formula"].startswith("cbind")),
        "Smooths, random effects and ridge are now fitted to REML's highest maximum, by Laplace's "
        "approximation where that is needed, and ridge treats all levels of a factor alike.": (
            call["learner"] is None
            and (has_levels or has_smooths or arguments.get("penalty") == "ridge")
        ),
        "A loaded `learner` now calibrates new levels as it did before it was saved.": (
            has_levels and call["learner"] is not None
        ),
        "Scores now allow for the variance of random effects, whose levels are no columns.": (
            has_levels
            and (
                call["learner"] is None
                or family != "gaussian"
                or call["scale"] == "auto"
                or arguments["score"] == "cqr"
            )
        ),
        "Estimated density ratios and propensities now rest on bounded features, and no "
        "calibration row may hold a large share of their mass.": (
            "classifiers" in state.get("drawn", {})
        ),
        'With a factor, scale="auto" now treats all its levels alike.': call["scale"] == "auto",
        "The standard errors of an ordinal fit now come from its exact information.": (
            family == "ordinal" and call["learner"] is None
        ),
    }
    if not arguments.get("guards", True):
        # It was first saved in format 1.
        applies |= {
            "Pearson's score now takes a count's variance at a mean no lower than a floor.": (
                family in _COUNTS and arguments["score"] == "pearson"
            ),
            "The spread of a `scale` formula is now drawn toward the common one.": (
                call["scale"] is not None
            ),
            "A `learner`'s means of amounts now have a floor that is learned from the rows.": (
                call["learner"] is not None and family in _AMOUNTS
            ),
            "Terms now see zoned times that are held as objects in their own zone, not in UTC.": (
                any(map(_holds_zoned_objects, call["data"]["columns"]))
            ),
        }
    return [sentence for sentence, does_apply in applies.items() if does_apply]


def changes_since_format_3(call: State | None) -> list[str]:
    """The same for format 3, beside what the check of its stored answers would find."""
    if call is None:
        return []
    family = call["family"]["name"]
    is_least_squares = family == "gaussian" and call["family"]["link"][0] == "Identity"
    words = [token.text for token in tokenize(call["formula"])]
    is_penalised = (
        _has_random_term(call["formula"])
        or not {("s", "("), ("te", "(")}.isdisjoint(pairwise(words))
        or call["arguments"].get("penalty") == "ridge"
    )
    applies = {
        "Mixed models outside the Gaussian family now maximise the marginal likelihood, so their "
        "coefficients lie further from 0.": (
            _has_random_term(call["formula"]) and call["learner"] is None and not is_least_squares
        ),
        "Its `fit` is now the median of its distribution, and its curves and bounds step at tied "
        "times.": family in _CENSORED,
        "Its totals now allow for the error of its smooths, ridge or random effects.": (
            is_penalised and call["learner"] is None and call["arguments"].get("time") is None
        ),
        "Totals of forecasts now set aside past totals from start-up, and those that were "
        "forecast with next to no doubt.": call["arguments"].get("time") is not None,
        "Steps, seasons and the times of forecasts now follow the calendar that the times keep "
        "to. Ask the fit again for any distribution that was saved with it.": (
            _clock_has_changed(call)
        ),
    }
    return [sentence for sentence, does_apply in applies.items() if does_apply]


def _has_random_term(formula: str) -> bool:
    """Whether a bar stands outside every call. Inside one, as in I(a | b), it means "or"."""
    are_calls = []
    for before, token in pairwise(tokenize(formula)):
        if token.text == "(":
            are_calls.append(before.is_name)
        elif token.text == ")":
            del are_calls[-1:]
        elif token.text in ("|", "||") and not any(are_calls):
            return True
    return False


def _clock_has_changed(call: State) -> bool:
    """Whether up to format 3 its times were counted, continued or named otherwise."""
    formulas = [call["formula"], call["scale"], call["arguments"].get("by")]
    tokens = [token for text in formulas if isinstance(text, str) for token in tokenize(text)]
    seasonal = {
        argument.name
        for function, argument in zip(tokens, tokens[2:], strict=False)
        if function.text in ("season", "fourier") and argument.is_name
    }
    time = call["arguments"].get("time")
    frame = unpack_frame(call["data"]) if seasonal or time is not None else {}
    return any(
        _is_counted_anew(frame[name], name in seasonal)
        for name in {time, *seasonal}
        if name in frame
    )


def _is_counted_anew(column: pd.Series, has_seasons: bool) -> bool:
    times = as_times(column.array, column.name).dropna()
    clock = Clock.learn(times, column.name)
    if clock.delay.any() or clock.dial.epoch is not None or isinstance(clock.dial.zone, str):
        return True
    if isinstance(clock.calendar, Months) and len(clock.calendar.slots) == 12:
        is_fiscal = has_seasons and "Q-" in str(column.dtype) and "DEC" not in str(column.dtype)
        is_on_day = clock.after(times, np.zeros(len(times), dtype=int)).day == times.day
        return is_fiscal or not (all(clock.calendar.day.weekdays) and is_on_day.all())
    if not isinstance(clock.calendar, Even):
        return True
    if not isinstance(times, pd.DatetimeIndex) or clock.step >= DAY:
        return False
    starts_late = (times[0] - times[0].normalize()).total_seconds() % clock.step > 0
    return (has_seasons and starts_late) or (times.tz is not None and clock.step > HOUR)


def _holds_zoned_objects(column: tuple[Any, ...]) -> bool:
    labels = column[2] if column[0] == "coded" else []
    return any(isinstance(label, datetime.datetime) and label.tzinfo for label in labels)


# --------------------------------------------------------------------------------------------------
# From each format to the next.
#
# A step names the defaults of its day, and rewrites formulas so that they mean what they meant.

# Where each kind of result keeps its call, if not at the top of its state.
_PLACE_OF_CALL = {
    "shifted fit": "fit",
    "homeostasis": "fit",
    "statsmodels formula": "fit",
    "treatment effects": "call",
}
# Format 2 marked constants with the format by whose rules their formulas were read.
_FORMAT_KEY = "<format>"
# Format 2 knew a table's kind by a column that only such tables have.
_KIND_OF_TABLE = {
    "martingale": "monitor",
    "covered": "backtest",
    "unbounded": "sensitivity",
    "widening": "importance",
    "interval_score": "comparison",
}


def migrated(version: int, kind: str, state: State) -> tuple[State, list[str]]:
    """The state in today's format, and a sentence for each way in which its answers change."""
    changes = []
    if version < 2:
        state = _with_call(kind, state, _call_in_format_2)
    if version < 3:
        changes = changes_since_format_2(state, _call_of(kind, state))
        state = _in_format_3(kind, state)
    if version < 4:
        changes += changes_since_format_3(_call_of(kind, state))
    if version < 4 and kind == "treatment effects":
        state = _effects_in_format_4(state)
        changes.append(
            "Treatment effects now fit each arm on all its rows, not in halves, and their limits "
            f"allow for small arms and rare events. {state['treated']!r} is still the treated arm."
        )
    return state, changes


def _call_of(kind: str, state: State) -> State | None:
    if kind == "fit":
        return state
    return state[_PLACE_OF_CALL[kind]] if kind in _PLACE_OF_CALL else None


def _with_call(kind: str, state: State, change: Callable[[State], State]) -> State:
    call = _call_of(kind, state)
    if call is None:
        return state
    return change(call) if kind == "fit" else state | {_PLACE_OF_CALL[kind]: change(call)}


def _call_in_format_2(call: State) -> State:
    """Name the score that was the default then. Format 2 marked such calls by `guards`."""
    score = call["arguments"]["score"]
    if score is None:
        score = "residual" if call["family"]["name"] == "binomial" else "pearson"
    return call | {"arguments": call["arguments"] | {"score": score, "guards": False}}


def _in_format_3(kind: str, state: State) -> State:
    if kind in ("shifted fit", "treatment effects"):
        call = _call_of(kind, state)
        assert call is not None
        state = _with_todays_formulas(state, ("ratio", "debias", "propensity"), call["data"])
    if "cases" in state:
        cases = _cases_in_format_3(state["cases"])
        if "source" in state:
            cases = with_level_codes(cases, state["source"]._fitted.design)
            cases = with_tracks(cases, state["source"]._fitted.calibration)
        state = state | {"cases": cases}
    if kind == "distribution":
        state = {"back_transform": False, "held_out": None} | state
    if kind == "table":
        names = state["frame"]["names"]
        kinds = (kind for column, kind in _KIND_OF_TABLE.items() if column in names)
        state = state | {"kind": next(kinds, "comparison")}
    return _with_call(kind, state, _call_in_format_3)


def _call_in_format_3(call: State) -> State:
    arguments = {name: value for name, value in call["arguments"].items() if name != "guards"}
    if call["family"]["name"] == "tweedie" and arguments["seed"] is None:
        # Its default method now has folds. They must be the same at each loading.
        arguments["seed"] = 0
    if isinstance(arguments.get("by"), str) and arguments["by"].lstrip().startswith("~"):
        arguments["by"] = with_patsys_te(arguments["by"])
    call = call | {"arguments": arguments, "draws": None}
    if _is_read_as_format_1(call):
        call = call | {"data": _with_numeric_response(call)}
    return _with_todays_formulas(call, ("formula", "scale"), call["data"])


def _is_read_as_format_1(state: State) -> bool:
    return state["constants"].get(_FORMAT_KEY, ("value", 1)) == ("value", 1)


def _with_todays_formulas(state: State, keys: tuple[str, ...], data: State) -> State:
    constants = {name: each for name, each in state["constants"].items() if name != _FORMAT_KEY}
    formulas = {key: state[key] for key in keys if isinstance(state.get(key), str)}
    if _is_read_as_format_1(state):
        formulas, constants = in_todays_syntax(formulas, constants, data)
    formulas = {key: with_patsys_te(formula) for key, formula in formulas.items()}
    return state | formulas | {"constants": constants}


def _with_numeric_response(call: State) -> State:
    """Format 1 read a category of numbers, as the response of a family for numbers, as those."""
    data = call["data"]
    response = call["formula"].partition("~")[0].strip().strip("`")
    if call["family"]["name"] == "binomial" or response not in data["names"]:
        return data
    place = data["names"].index(response)
    if data["columns"][place][0] != "category":
        return data
    frame = unpack_frame(data)
    frame.isetitem(place, frame.iloc[:, place].astype(float))
    return pack_frame(frame)


def _effects_in_format_4(state: State) -> State:
    """The later label was the treated arm. What was learned from halves is learned again."""
    call = state["call"]
    labels = read_labels(unpack_frame(call["data"]), state["treatment"]).categories.tolist()
    arguments = call["arguments"] | {"method": None}
    if call["learner"] is None and not hasattr(state["propensity"], "fit"):
        arguments["seed"] = None
    known_odds = {key: odds for key, odds in state["drawn"].items() if key == "odds"}
    call = call | {"arguments": arguments}
    return state | {"call": call, "treated": labels[-1], "drawn": known_odds}


def _cases_in_format_3(cases: State) -> State:
    """Rows had a field for each role."""
    own = ("x", "offset", "weights")
    parts = cases["rows"]
    roles = {name: each for name, each in parts.items() if name not in own and each is not None}
    return cases | {"rows": {name: parts.get(name) for name in own}, "roles": roles}


# --------------------------------------------------------------------------------------------------
# The modules that pickles of `fit.model` named in formats 2 and 3, which have since moved.

_MOVED = {
    "regression.bridge": "inference.bridge",
    "regression.bridge_labels": "inference.bridge",
    "regression.rescaled": "inference.bridge",
    "inference.bridge.glm": "inference.bridge",
    "inference.bridge.labels": "inference.bridge",
    "inference.bridge.rescaled": "inference.bridge",
    "core.learners.basis": "core.linalg.basis",
    # These held the function that made a formula again, and its argument, which is not needed.
    "regression.parametric": "storage.migrations",
    "regression.parametric_glm": "storage.migrations",
    "regression.parametric_labels": "storage.migrations",
}
GlmCoefficients = MultinomialCoefficients = OrdinalCoefficients = None


def _formula_again(kind: None, state: dict[str, Any]) -> Any:
    restore = importlib.import_module("conformal_stats.storage").restore
    return restore(2, "statsmodels formula", {"fit": state})


class _Forwarding(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        place = _MOVED[self.__name__.removeprefix("conformal_stats.")]
        return getattr(importlib.import_module(f"conformal_stats.{place}"), name)


for _old in _MOVED:
    sys.modules[f"conformal_stats.{_old}"] = _Forwarding(f"conformal_stats.{_old}")
