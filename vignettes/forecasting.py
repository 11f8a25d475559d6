# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Forecasting
#
# How much carbon dioxide will be in the air next year? An ordinary conformal interval assumes
# that new rows are drawn like the old ones. Next year's rows are not.
#
# ## What goes wrong
#
# The data are monthly means at Mauna Loa, in parts per million. We fit a curved trend with an
# effect for each month, and hold back the last five years.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import co2, macrodata

import conformal_stats as cs

air = co2.load_pandas().data.resample("MS").mean().rename_axis("date").reset_index()
past, future = air[:-60], air[-60:]
formula = "co2 ~ poly(date, 2) + factor(date.dt.month)"

plain = cs.conformal(formula, past)
with warnings.catch_warnings(record=True) as caught:
    print(f"95% intervals cover {plain.evaluate(future)['coverage'].item():.0%}")
print(caught[0].message)

# %% [markdown]
# The errors come in runs: a month above the curve is followed by another. A row that is left out
# still has its neighbours in the fit, so held-out errors are those of filling a gap, and a
# forecast is harder than that.
#
# ## Rolling forecasts
#
# With `time`, the model is fitted again at each past month, on the rows up to it. Its errors one,
# two or twelve months later are real forecast errors, and they calibrate the forecast at the same
# *horizon*.

# %%
fit = cs.conformal(formula, past, time="date")
print(fit.predict(future).iloc[[0, 2, 11, 59]].round(2))
ax = fit.plot()

# %% [markdown]
# The fan opens as the horizon grows. It starts narrow because the last error is carried over: if
# this month lies above the curve, so does the forecast for the next. A forecast has a whole
# distribution, like any other row:

# %%
next_year = fit.distribution(future[11:12])
print(f"chance of more than 364.5 in a year: {1 - next_year.cdf(364.5).item():.0%}")

# %% [markdown]
# ## The backtest
#
# No method can guarantee to cover a future that is free to differ from the past. What we can ask
# is how the same recipe would have done so far.

# %%
print(fit.summary().coverage.round(2))
axes = fit.backtest(horizon=12).plot()

# %% [markdown]
# At one month, coverage is near the level. At twelve, the misses come in runs of many months, so
# these decades hold only a few independent tests, and the figure is rough.
#
# ## A level that adapts
#
# Here is a series whose errors grow: American private investment, by quarter, swings more as it
# gets larger. Past errors are then too small a guide. Adaptive conformal inference raises its level
# after each miss, and lowers it slowly while there are none.

# %%
economy = macrodata.load_pandas().data
economy["quarter"] = pd.period_range("1959Q1", periods=len(economy), freq="Q")
for method in ("rolling", "aci"):
    investment = cs.conformal("realinv ~ quarter", economy, time="quarter", method=method)
    record = investment.backtest(level=0.8)
    width = np.median(record["upper"] - record["lower"])
    print(f"{method}: covers {record['covered'].mean():.0%}, with a median width of {width:.0f}")
axes = record.plot()

# %% [markdown]
# The level was 80%. In the long run, the adaptive method cannot miss much more often than that
# allows, whatever the series does. It pays with wider intervals, infinite after a bad run.
#
# ## Watching a fit
#
# A fit without `time` is good only while new rows are like the old. `monitor` bets against that,
# row by row, and rings when its winnings reach 100 times its stake. If nothing changes, that
# happens with a chance of about 1% at most, however long we watch.

# %%
watch = plain.monitor(future)
print(f"alarm in {future.loc[watch['alarm'].idxmax(), 'date']:%B %Y}")
axes = watch.plot()

# %% [markdown]
# The p-values should be spread evenly. Once they crowd toward 0, the martingale climbs.
#
# ## Exercises
#
# 1. Fit a straight trend with `time`. How much do the intervals widen at horizon 1, and at 12?
#    Why so differently?
# 2. Forecast `log(realinv)` instead. Is the adapting level still needed? Use `back_transform=True`
#    to compare the widths.
# 3. Shuffle the rows of `air`, fit on 300 without `time`, and monitor the rest. Does it ring?

# %% tags=["remove-cell"]
plt.show()
