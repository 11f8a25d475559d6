"""Each two choices either keep the contract, or are refused as the table of what combines says."""

import re

import pytest
from combinations import (
    PAGE,
    ROWS,
    build,
    choices,
    is_listed_as_refused,
    merged,
    page,
    pairs,
    rows_for,
)
from contract import check_fit, check_reports

import conformal_stats as cs


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize(
    ("first", "second", "arguments"),
    [pytest.param(*pair, id=" ".join(pair[:2])) for pair in pairs()],
)
def test_pair(first, second, arguments):
    if is_listed_as_refused(arguments):
        with pytest.raises(cs.ConformalError) as refusal:
            build(arguments)
        named = re.findall(r"[a-z_]{2,}|s\(|\(1 \|", f"{first} {second}")
        assert refusal.traceback[-1].name == "check_choices"
        assert any(word in str(refusal.value) for word in named)
        return
    fit = build(arguments)
    check_fit(fit, rows_for(arguments, 6, 2, first_day=ROWS))
    check_reports(fit, rows_for(arguments, 300, 3, first_day=ROWS).assign(day=ROWS))


def test_the_manual_shows_the_table():
    assert PAGE.read_text("utf-8") == page()


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
@pytest.mark.parametrize(
    ("choice", "method"),
    [
        ('family="poisson"', "jackknife+"),
        ("cluster", "jackknife+"),
        ('by="~ x"', "split"),
        ("time", "rolling"),
        *((name, "cv+") for name in ('score="cqr"', 'scale="~ x"', 'scale="auto"', "learner")),
        *((name, "cv+") for name in ("penalty", "s(x)", "(1 | g)", 'family="tweedie"')),
        *((name, "cv+") for name in ('family="ordinal"', 'family="cox"')),
    ],
)
def test_the_default_method(choice, method):
    assert f", {method}, " in repr(build(merged(choices()[choice])))
