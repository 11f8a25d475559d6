# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Proportions and labels
#
# How many of these pupils will pass? Which party does this voter lean to? The answer to the first
# is a range of counts, and to the second a set of labels, which is large where the model cannot
# tell.
#
# ## Successes out of trials
#
# For 303 Californian school districts, we know how many pupils scored above and below the
# national median in maths. `cbind` takes the two counts, as in R.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from statsmodels.datasets import anes96, star98

import conformal_stats as cs

districts = star98.load_pandas().data
train, test = districts[::2], districts[1::2]
formula = "cbind(NABOVE, NBELOW) ~ LOWINC + PERASIAN + PERBLACK + PERHISP"
fit = cs.conformal(formula, train, family="binomial")

typical = train[["LOWINC", "PERASIAN", "PERBLACK", "PERHISP"]].median().to_dict()
sizes = pd.DataFrame(typical | {"trials": [20, 200, 2000]}, index=["20", "200", "2,000"])
print(fit.predict(sizes, level=0.9, classical=True).round())

# %% [markdown]
# `fit` is the expected count. For 20 pupils, chance decides, and the two kinds of set nearly agree.
# For 2,000, the binomial law claims far too much: districts differ in ways that the formula lacks,
# and that does not average out over pupils. The conformal sets learn how much.

# %%
sets = fit.predict(test, level=0.9, classical=True)
for name, prefix in (("conformal", ""), ("classical", "classical_")):
    covered = test["NABOVE"].between(sets[prefix + "lower"], sets[prefix + "upper"])
    print(f"{name} 90% sets cover {covered.mean():.0%}")

# %% [markdown]
# ## Labels without an order
#
# The 1996 American National Election Study asked 944 voters for their party, and where they stand
# from liberal (1) to conservative (7).

# %%
voters = anes96.load_pandas().data
parties = ["Democrat", "Independent", "Republican"]
voters["party"] = pd.cut(voters["PID"], [-1, 2, 3, 6], labels=parties)
train, test = voters[::2], voters[1::2]
party = cs.conformal("party ~ selfLR + educ + income", train, family="multinomial", seed=1)

three = pd.DataFrame({"selfLR": [2, 4, 7], "educ": 5, "income": 20}, index=["left", "mid", "right"])
print(party.predict(three, level=0.8))
axes = party.distribution(three).plot(level=0.8)

# %% [markdown]
# `fit` is the likeliest label, and `labels` the set, from the likeliest down. Each bar is a label's
# p-value, and the set holds those above 0.2. A voter in the middle could be of either party, and
# the set says so.
#
# ## Covering each class
#
# The guarantee is for voters on average, so a rare class may be covered badly. Only 4% are
# independents. `by=` the response ranks each label among the voters of its own class.

# %%
fits = {"all voters": party, "by class": party.update(by="party")}
records = {name: each.evaluate(test, level=0.8, by="party") for name, each in fits.items()}
print(pd.concat(records)[["n", "coverage", "width"]].round(2))

# %% [markdown]
# Independents are now covered too. They look like everyone else, so many more sets must hold them.
# With so few to test on, their figure is noisy.
#
# ## Labels with an order
#
# The voters' own place from liberal to conservative is ordered. The ordinal family fits
# proportional odds, and its sets are runs of labels, with a `lower` and an `upper` end.

# %%
places = ["far left", "left", "centre left", "centre", "centre right", "right", "far right"]
voters["place"] = pd.Categorical.from_codes(voters["selfLR"].astype(int) - 1, places, ordered=True)
place = cs.conformal("place ~ party + age + educ", voters, family="ordinal", seed=1)

pair = pd.DataFrame({"party": ["Democrat", "Republican"], "age": 45, "educ": 5})
print(place.predict(pair, level=0.8)[["fit", "lower", "upper", "size"]])
print(place.distribution(pair).pmf().round(2))

# %% [markdown]
# ## Exercises
#
# 1. Refit the districts with `family="quasibinomial"`. What changes in `summary()`, and what in
#    `predict`?
# 2. Refit the parties with `score="residual"`. Compare the mean size of the sets, and the coverage
#    of the voters with `selfLR` of 4.
# 3. Give the parties a `learner`, such as scikit-learn's `RandomForestClassifier`. Are the sets
#    smaller?

# %% tags=["remove-cell"]
plt.show()
