# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sharper intervals
#
# Every conformal interval covers on average. A good one is also narrow where the response is easy
# to predict, and wide where it is not. Four additions to a call work toward that.
#
# ## Let the errors have a shape
#
# Engel's 235 households spend more on food as their income rises, and differ more in what they
# spend. A plain interval has one width for all of them.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_diabetes
from statsmodels.datasets import anes96, engel, randhie

import conformal_stats as cs

households = engel.load_pandas().data
plain = cs.conformal("foodexp ~ income", households)
auto = plain.update(scale="auto", seed=1)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for fit, ax, title in ((plain, left, "plain"), (auto, right, 'scale="auto"')):
    fit.plot("income", levels=[0.9], ax=ax)
    ax.set(title=title, xlim=(300, 3000), ylim=(0, 2200))

# %% [markdown]
# `scale="auto"` learns where the errors are centred, and how far they spread on each side. The line
# is the same in both panels: only the band has changed. Each fit can judge itself, because every
# household was scored by a model that did not see it.

# %%
for fit in (plain, auto):
    print(fit.summary(level=0.9).coverage[["n", "coverage", "width"]].round(2))

# %% [markdown]
# Both cover about 90% in all. The plain fit gets there by covering nearly all of the poor and too
# few of the rich. The second is even, and narrower on average too.
#
# ## Let the mean bend
#
# `s(x)` is a smooth curve, and the data choose how much it bends. Here is the income bracket, from
# 1 to 24, of 944 American voters in 1996.

# %%
voters = anes96.load_pandas().data
curved = cs.conformal("income ~ s(age) + educ", voters, scale="auto", bounds=(1, 24), seed=1)
print(curved.summary(level=0.9))
ax = curved.plot("age")

# %% [markdown]
# The effective degrees of freedom count the parameters that the curve really uses, where a
# straight line has 1. Income peaks in middle age, and the band is skewed: there is more room below
# a high income than above it.
#
# ## Shrink many coefficients
#
# Ten measurements of a diabetes patient, with all their products, make 55 columns. With 100
# patients, least squares spends most of its rows on noise. `penalty="ridge"` draws the
# coefficients toward 0, by as much as the data ask for.

# %%
patients = load_diabetes(as_frame=True).frame
train = patients[:100]
test = patients[100:]
fits = {
    "least squares": cs.conformal("target ~ .^2", train),
    "ridge": cs.conformal("target ~ .^2", train, penalty="ridge", seed=1),
}
print(cs.compare(fits, test, level=0.9)[["coverage", "width", "interval_score"]].round(2))

# %% [markdown]
# The interval score adds to each width a charge for any miss, so lower is better. Ridge covers
# more of the patients, with two thirds of the width.
#
# ## Promise coverage to groups that overlap
#
# `scale="auto"` usually evens out coverage, but guarantees only the average. A formula as `by`
# guarantees the level within each of its groups, also where one person is in several. Suppose
# that we predict doctor visits with a crude straight line, and owe 90% to people in poor health
# and to people with a physical limitation.

# %%
people = randhie.load_pandas().data.assign(limited=lambda rows: rows["physlm"] > 0.5)
people = people.sample(frac=1, random_state=1)
train = people[:12_000]
test = people[12_000:]
groups = {"all": test, "poor health": test[test["hlthp"] == 1], "limited": test[test["limited"]]}

table = {}
for name, by in (("plain split", None), ("by a formula", "~ hlthp + limited")):
    fit = cs.conformal("mdvis ~ lncoins + disea", train, method="split", by=by, seed=1)
    table[name] = {
        group: fit.evaluate(rows, level=0.9)["coverage"].iloc[-1] for group, rows in groups.items()
    }
print(pd.DataFrame(table).round(2))

# %% [markdown]
# Plain split fails both groups. With `by`, each is at the level up to sampling noise, which is a
# few points for the 113 test rows in poor health.
#
# ## Exercises
#
# 1. Fit `log(foodexp) ~ log(income)`, with and without `scale="auto"`. How much is left to gain
#    once the model is nearly right?
# 2. Replace `s(age)` by `age`, and keep `scale="auto"`. Which follows the hump, the line or the
#    band?
# 3. Fit the diabetes data with 200 and with 400 patients. When does ridge stop mattering?
# 4. Add `disea` to the formula in `by`. Check the coverage with each test row weighted by `disea`.

# %% tags=["remove-cell"]
plt.show()
