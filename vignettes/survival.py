# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Censored times
#
# A patient asks how long they can count on. The study that should tell them ended while many
# patients were still well. Those times are *censored*: we know only that they are longer.
#
# The data are 137 bone marrow transplants for leukaemia (Copelan et al. 1991, as given by Klein and
# Moeschberger). `days` runs to relapse or death, or else to the last visit.

# %%
from importlib.resources import files

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import conformal_stats as cs

patients = pd.read_csv(files("statsmodels.duration.tests.results") / "bmt.csv")
patients.columns = ["group", "days", "failed"]
print(patients.groupby("group")["failed"].agg(["size", "mean"]).round(2))

# %% [markdown]
# ## Two shortcuts that fail
#
# We could drop the censored patients, or take their last visit for a failure. Either makes the
# times too short. `Surv(days, failed)` uses what is known of them, and no more.

# %%
groups = pd.DataFrame({"group": sorted(patients["group"].unique())}).set_index("group", drop=False)
fits = {
    "dropped": cs.conformal("log(days) ~ group", patients.query("failed == 1")),
    "as failures": cs.conformal("log(days) ~ group", patients),
    "censored": cs.conformal("Surv(days, failed) ~ group", patients, "cox", seed=1),
}
chances = {
    name: fit.distribution(groups, back_transform=True).survival(4 * 365)
    for name, fit in fits.items()
}
print(pd.DataFrame(chances).round(2))

# %% [markdown]
# These are the chances of four years without failure. Dropping the censored patients drops nearly
# all who were cured.
#
# ## The fit
#
# Cox's model lets each group multiply a common hazard, which is the rate of failing among those who
# have not yet failed. The coefficients are those of R's `coxph`.

# %%
fit = fits["censored"]
print(fit.summary(level=0.8))

# %%
print(fit.conf_int(exp=True).round(2))
fit.plot()

# %% [markdown]
# Low-risk AML has little over half the hazard of ALL. Each curve crosses the line of a level at
# about its lower bound for that level.
#
# ## How long, at least?
#
# The default interval is a lower bound, since that is what censored data can support. Ask for two
# sides, and the upper end is infinite: over a tenth of each group outlive the follow-up.

# %%
print(fit.predict(groups, level=0.8).round())
print(fit.predict(groups, level=0.8, interval="equal-tailed").round())

# %% [markdown]
# ## A wrong model still covers
#
# A Weibull time fits these data badly, since the hazard falls to nearly 0 after two years. Its own
# 60% bounds, from its coefficients, are too late: more than 40% fail sooner.
# The conformal bounds take the same coefficients, and learn the law from the data.

# %%
weibull = fit.update(family="weibull")
effects = [weibull.params.get(f"group[T.{name}]", 0) for name in groups.index]
typical = np.exp(weibull.params["Intercept"] + np.array(effects))
scale = np.exp(weibull.params["Log(scale)"])
bounds = {
    "Weibull's own": pd.Series(typical * (-np.log(0.6)) ** scale, groups.index),
    "conformal": weibull.predict(groups, 0.6)["lower"],
}
print(pd.DataFrame(bounds).round())
for name, bound in bounds.items():
    is_early = (patients["days"] < patients["group"].map(bound)) & (patients["failed"] == 1)
    print(f"{name}: {is_early.mean():.0%} were seen to fail sooner.")
weibull.plot_scores()

# %% [markdown]
# The panels set each group's held-out curve against Kaplan and Meier's, which uses no model.
#
# ## What cannot be checked
#
# All this assumes that being censored says nothing of the time to come. Suppose instead that half
# of the failures had been missed, because those patients stopped coming the day before.

# %%
missed = (patients["failed"] == 1) & (np.random.default_rng(1).random(len(patients)) < 0.5)
careless = patients.assign(days=patients["days"] - missed, failed=patients["failed"] - missed)
misled = fit.update(data=careless)
print(f"It believes that it covers {misled.evaluate(level=0.8)['coverage'].item():.0%}.")
is_early = (patients["days"] < misled.predict(patients, 0.8)["lower"]) & (patients["failed"] == 1)
print(f"It covers {1 - is_early.mean():.0%}.")

# %% [markdown]
# No figure from the careless data shows the loss. Only knowing why patients left can.
#
# ## Exercises
#
# 1. Add `by="group"`. What does the guarantee now say, and what is the highest level that the
#    smallest group supports?
# 2. Compare the three families with `cs.compare`. Is any difference more than chance?
# 3. End the study after one year: censor every later time at 365 days. Which 80% bounds change?
#    What happens to the bounds at 50%, and why?
# 4. Test whether the groups differ, with `fit.anova()`. Which assumption does that need, and the
#    bounds not?

# %% tags=["remove-cell"]
plt.show()
