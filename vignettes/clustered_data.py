# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Clustered data
#
# Rows often come in groups, or *clusters*: visits of a patient, pupils of a school, years of a
# country. Before you fit, ask whether the rows to be predicted belong to new clusters or to those
# that you have. The two need different intervals.
#
# The World Bank gives each country's births per woman. We take every fifth year from 1970 to 2010,
# and predict the rate from the year and from `start`, the country's rate in 1960. Half of the
# countries are kept back.

# %%
from importlib.resources import files

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from statsmodels.datasets import fertility

import conformal_stats as cs

wide = fertility.load_pandas().data.rename(columns={"Country Name": "country", "1960": "start"})
years = [str(year) for year in range(1970, 2011, 5)]
rates = wide.melt(["country", "start"], years, var_name="year", value_name="rate")
rates = rates.astype({"year": int}).dropna()

chosen = rates["country"].drop_duplicates().sample(frac=0.5, random_state=3)
known = rates[rates["country"].isin(chosen)]
others = rates.drop(index=known.index)
print(f"{len(known)} rows of {len(chosen)} countries")

# %% [markdown]
# ## What goes wrong
#
# Fit a random forest, and ask for 90%.

# %%
forest = RandomForestRegressor(n_estimators=30)
plain = cs.conformal("log(rate) ~ year + start", known, learner=forest, seed=1)
shown = ["coverage", "width"]
tables = {"held-out rows": plain.evaluate(level=0.9), "new countries": plain.evaluate(others, 0.9)}
print(pd.concat(tables).droplevel(1)[shown].round(2))

# %% [markdown]
# The fit's own held-out rows are covered, and new countries are not. Hardly any two countries share
# a value of `start`, so the forest uses it to recognise the country. A held-out row is easy, since
# the forest has seen that country's other years. The end of `plain.summary()` points this out.
#
# ## New clusters
#
# With `cluster`, a row is scored by a model that saw nothing of its country, just as a new row will
# be. We try it for the forest, and for a linear model.

# %%
line = plain.update(learner=None)
fits = {
    "forest": plain,
    "forest, clustered": plain.update(cluster="country"),
    "line": line,
    "line, clustered": line.update(cluster="country"),
}
print(cs.compare(fits, others, level=0.9)[[*shown, "interval_score"]].round(2))

# %% [markdown]
# The forest now covers, at over twice the width. That also reverses the choice of model: the forest
# seemed the sharper, and for new countries the line is. The line's intervals change little, since
# three coefficients cannot memorise 97 countries. Its standard errors do change, and the summary
# says what is now promised.

# %%
clustered = fits["line, clustered"]
print(clustered.summary(level=0.9))

# %% [markdown]
# The promise is an average over countries, and does not hold for each.

# %%
by_country = clustered.evaluate(others, level=0.9, by="country")["coverage"]
print(f"{(by_country == 1).sum()} of {len(by_country)} countries are covered in every year")
print(by_country.nsmallest(3).round(2))

# %% [markdown]
# Misses come together, in the countries that took an unusual path.
#
# ## Known clusters
#
# To fill a gap in a known country's record, its other years are just what we should use.
# `(1 | country)` is a *random intercept*: each country gets its own effect, shrunk toward 0. We
# hide a fifth of the known rows, and predict both those and the new countries with one fit.

# %%
gaps = known.sample(frac=0.2, random_state=1)
mixed = cs.conformal("log(rate) ~ year + start + (1 | country)", known.drop(gaps.index), seed=1)
both = pd.concat([gaps.assign(kind="known country"), others.assign(kind="new country")])
print(mixed.evaluate(both, level=0.9, by="kind")[["n", *shown]].round(2))

# %% [markdown]
# Both are covered at about the level, and a known country needs half the width. The fit sees which
# kind each row is. It calibrates a known country by leaving out rows, and a new one by leaving out
# countries. Here is one country, under its own name and under a name that the fit has not seen.

# %%
country = known[known["country"] == "Brazil"]
versions = {"Brazil, known": country, "Brazil, as if new": country.assign(country="new")}
_, pair = plt.subplots(1, 2, figsize=(10.5, 3.6), sharey=True, layout="constrained")
for ax, (title, rows) in zip(pair, versions.items(), strict=True):
    band = mixed.predict(rows, level=0.9, back_transform=True)
    ax.fill_between(rows["year"], band["lower"], band["upper"], alpha=0.25, label="90% interval")
    ax.plot(rows["year"], band["fit"], label="fit")
    ax.plot(rows["year"], rows["rate"], "ko", label="observed")
    ax.set(title=title, xlabel="year")
pair[0].set_ylabel("births per woman")
legend = pair[0].legend()

# %% [markdown]
# Neither fit is a forecast. For years after 2010, use `time="year"`.
#
# ## Growth curves
#
# Clusters can differ in their slopes too. Lauridsen, Højsgaard and Sørensen (1999) weighed 72 pigs
# each week, and statsmodels ships the table with its tests. A *random slope* gives each pig its own
# rate of growth: `(Time | Pig)` holds an intercept, a slope, and the correlation between them.

# %%
pigs = pd.read_csv(files("statsmodels.regression.tests.results") / "dietox.csv")
parallel = cs.conformal("Weight ~ poly(Time, 2) + (1 | Pig)", pigs, seed=1)
growth = parallel.update("Weight ~ poly(Time, 2) + (Time | Pig)")
print(growth.variance_components.round(2))
models = {"parallel curves": parallel, "own slopes": growth}
print(cs.compare(models, level=0.9)[[*shown, "interval_score"]].round(2))

# %% [markdown]
# The pigs' slopes have a standard deviation of 0.65 kg a week. Allowing for that narrows the
# interval for a missed weighing by 30%. For a pig that we have not met, the slope is unknown, and
# its effect adds up over the weeks. The interval of the second fit fans out as the pigs do.

# %%
weeks = pd.DataFrame({"Time": range(1, 13), "Pig": "new"})
_, pair = plt.subplots(1, 2, figsize=(10.5, 3.6), sharey=True, layout="constrained")
for ax, (title, fit) in zip(pair, models.items(), strict=True):
    band = fit.predict(weeks, level=0.9)
    ax.fill_between(weeks["Time"], band["lower"], band["upper"], alpha=0.25)
    ax.plot(pigs.pivot(index="Time", columns="Pig", values="Weight"), color="black", linewidth=0.2)
    ax.set(title=f"A new pig, under {title}", xlabel="week")
label = pair[0].set_ylabel("weight (kg)")

# %% [markdown]
# `random_effects` holds each pig's departure from the common curve, and a plot along `Pig` puts the
# pigs in order.

# %%
print(growth.random_effects["Pig"].nlargest(3, "Time").round(2))
ax = growth.plot("Pig", at={"Time": 12})

# %% [markdown]
# Did the dose of copper, `Cu`, change the rate of growth? A dose was given to a whole pig, so the
# evidence is 72 slopes, and not 861 weighings. Only the second fit knows that.

# %%
copper = ". ~ . + factor(Cu) * Time"
tests = {name: fit.update(copper).anova().iloc[-1] for name, fit in models.items()}
print(pd.DataFrame(tests).T.round(3))

# %% [markdown]
# Neither finds an effect, but parallel curves make the statistic seven times as large.
#
# ## Exercises
#
# 1. Fit the clustered line to 15 countries, and ask for 90%. Read the warning. Which level can they
#    support? What does `interval="symmetric"` change?
# 2. Use every year in place of every fifth. What happens to the plain forest's coverage of new
#    countries, and to the clustered line's width? Are more rows worth as much as more countries?
# 3. `clustered.audit(level=0.9)` shows where coverage is lowest. Add `scale="auto"` to the
#    clustered line. Does it even out? Compare the interval scores.
# 4. Fit both growth models to 50 pigs, and evaluate the others with `by="Time"`. In which weeks do
#    parallel curves cover too little, and in which too much?
# 5. The pigs came in litters. Add `(1 | Litter)`, and read the variance components. Predict a new
#    pig of a known litter at 80%, and one of a new litter. Which interval is narrower, and why?
# 6. Replace `(Time | Pig)` by `(Time || Pig)`, and then count the weeks from week 6. Which of
#    the two models changes its predictions with the origin of time?

# %% tags=["remove-cell"]
plt.show()
