# Writes rows.csv, and in r_values.tsv what lme4, lmerTest, nlme and mgcv make of them.
# Run it in this folder: Rscript r_reference.R
suppressMessages({library(lmerTest); library(mgcv)})
set.seed(1)
n <- 240
d <- data.frame(
  g = sample(24, n, TRUE), h = sample(9, n, TRUE), f = sample(c("a", "b", "c"), n, TRUE),
  x = round(rnorm(n), 2), u = round(runif(n, 0, 6), 2), v = round(runif(n, 0, 3), 2),
  w = round(runif(n, 0.5, 3), 1), t = sample(c(1, 2, 5), n, TRUE), n = sample(3:20, n, TRUE)
)
d$school <- (d$g - 1) %/% 3
d$room <- (d$g - 1) %% 3
d$between <- round(rnorm(24), 2)[d$g]
d$year <- 2000 + 10 * d$x
d$tiny <- d$u / 1e6
levels <- rnorm(8)[d$school + 1] + rnorm(24, 0, 0.8)[d$g] + d$x * rnorm(24, 0.5, 0.7)[d$g]
curves <- sin(d$u) * (1 + (d$f == "b")) + cos(d$u / 2) * sin(2 * d$v)
d$y <- round(levels + rnorm(9, 0, 0.6)[d$h] + d$v * rnorm(24, 0, 0.5)[d$g] + rnorm(n) / sqrt(d$w), 3)
d$wave <- round(curves + d$x / 2 + rnorm(24, 0, 0.4)[d$g] + rnorm(n, 0, 0.5) / sqrt(d$w), 3)
eta <- sin(d$u) + d$x / 3 + rnorm(24, 0, 0.6)[d$g]
d$count <- rpois(n, d$t * exp(eta))
d$spread <- rnbinom(n, 3, mu = d$t * exp(eta))
d$hits <- rbinom(n, d$n, plogis(eta))
d$event <- rbinom(n, 1, plogis(2 * eta))
d$amount <- round(rgamma(n, 6, 6 / exp(eta)), 3)
write.csv(d, "rows.csv", row.names = FALSE, quote = FALSE)
for (name in c("g", "h", "f", "school", "room")) d[[name]] <- factor(d[[name]])

lines <- list()
note <- function(source, formula, family, weights, ...) {
  values <- list(...)
  for (what in names(values)) lines[[length(lines) + 1]] <<- data.frame(
    source, formula, family, weights, what, values = paste(signif(values[[what]], 8), collapse = " ")
  )
}
some <- seq(1, n, by = 20)
exact <- list(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10, maxfun = 1e5))

# lme4 cannot fit a badly scaled slope, so it gets the same model in other units.
mixed <- function(formula, weights = "", same = formula) {
  d$prior <- if (weights == "") 1 else d[[weights]]
  fit <- lmer(as.formula(same), d, weights = prior, control = do.call(lmerControl, exact))
  parts <- as.data.frame(VarCorr(fit))
  table <- coef(summary(fit))
  if (same != formula) {
    return(note("lme4", formula, "gaussian", weights, fitted = fitted(fit)[some], t = table[-1, 4]))
  }
  note("lme4", formula, "gaussian", weights,
    estimate = table[, 1], std_error = table[, 2], df = table[, 3], fitted = fitted(fit)[some],
    sd = sort(parts$sdcor[is.na(parts$var2)]), correlation = sort(parts$sdcor[!is.na(parts$var2)]),
    edf = if (weights == "") sum(hatvalues(fit)) else numeric(), F = drop1(fit)$`F value`,
    pvalue = drop1(fit)$`Pr(>F)`, log_likelihood = logLik(refitML(fit)),
    parameters = attr(logLik(fit), "df") - 1, leverage = if (weights == "") hatvalues(fit)[some] else numeric()
  )
}
mixed("y ~ x + between + f + (1 | g)")
mixed("y ~ x + between + (x | g)")
mixed("y ~ x + offset(u) + (x | g)", "w")
mixed("y ~ x + (x || g)")
mixed("y ~ x + (0 + x | g)")
mixed("y ~ x + v + (x + v | g)")
mixed("y ~ x + (1 | school/room)", "w")
mixed("y ~ x + (1 | school:room)")
mixed("y ~ x + (1 | g) + (1 | h)")
mixed("y ~ x + (x | g) + (1 | school) + (1 | h)")
mixed("y ~ year + tiny + (year | g)", same = "y ~ x + u + (x | g)")

fit <- nlme::lme(y ~ between, d, ~ 1 | school / room, control = list(tolerance = 1e-10, niterEM = 200))
note("nlme", "y ~ between + (1 | school/room)", "gaussian", "",
  estimate = nlme::fixef(fit), std_error = sqrt(diag(vcov(fit))), fitted = fitted(fit)[some]
)

additive <- function(formula, family = "gaussian", weights = "", same = formula) {
  d$prior <- if (weights == "") 1 else d[[weights]]
  theirs <- gsub("s\\((u|v|tiny)", "s(bs = 'cr', \\1", same)
  theirs <- gsub("(1 | g)", "s(g, bs = 're')", theirs, fixed = TRUE)
  law <- switch(family, gamma = Gamma("log"), negative_binomial = nb(), get(family)())
  control <- list(scale.est = "pearson", epsilon = 1e-10, newton = list(conv.tol = 1e-10))
  fit <- gam(as.formula(theirs), law, d, weights = prior, method = "REML", control = control)
  table <- summary(fit)
  note("mgcv", formula, family, weights,
    estimate = table$p.table[, 1], std_error = table$p.table[, 2], edf = sum(fit$edf),
    term_edf = sort(table$edf), deviance = deviance(fit), fitted = fitted(fit)[some],
    leverage = fit$hat[some], log_likelihood = if (family %in% c("poisson", "binomial")) logLik(fit) else numeric()
  )
}
additive("wave ~ x + s(u) + s(v, k=6)")
additive("wave ~ year + s(tiny) + offset(v)", weights = "w")
additive("wave ~ x + f + s(u, by=f)")
additive("wave ~ s(u, by=v)")
additive("wave ~ x + te(u, v)", weights = "w")
additive("wave ~ x + te(u, v, k=c(6, 4)) + (1 | g)")
additive("count ~ x + s(u) + offset(log(t))", "poisson")
additive("count ~ year + s(tiny) + offset(log(t))", "poisson", "w")
additive("cbind(hits, n - hits) ~ x + s(u)", "binomial")
additive("event ~ x + s(u)", "binomial")
additive("spread ~ x + s(u) + offset(log(t))", "quasipoisson")
additive("cbind(hits, n - hits) ~ x + s(u)", "quasibinomial")
additive("spread ~ x + s(u) + offset(log(t))", "negative_binomial")
additive("amount ~ x + factor(g) + s(u)", "gamma")

# With nAGQ over 1, lme4 leaves a constant out of the likelihood of counts. It is the saturated one.
generalised <- function(formula, family, nodes = 1, weights = "", law = get(family)()) {
  d$prior <- if (weights == "") 1 else d[[weights]]
  control <- do.call(glmerControl, c(exact, tolPwrss = 1e-12))
  fit <- if (family == "negative_binomial") {
    glmer.nb(as.formula(formula), d, control = control)
  } else glmer(as.formula(formula), d, law, weights = prior, nAGQ = nodes, control = control)
  parts <- as.data.frame(VarCorr(fit))
  saturated <- if (nodes == 1) 0 else (sum(residuals(fit)^2) - fit@resp$aic()) / 2
  note("glmer", formula, family, weights,
    estimate = fixef(fit), ml_std_error = sqrt(diag(vcov(fit))), fitted = fitted(fit)[some],
    sd = sort(parts$sdcor[is.na(parts$var2)]), correlation = sort(parts$sdcor[!is.na(parts$var2)]),
    log_likelihood = logLik(fit) + saturated,
    parameters = attr(logLik(fit), "df") - (family == "negative_binomial")
  )
}
generalised("event ~ x + between + (1 | g)", "binomial", 25)
generalised("event ~ x + (1 | g)", "probit", 25, law = binomial("probit"))
generalised("count ~ x + f + offset(log(t)) + (1 | g)", "poisson", 25, "w")
generalised("cbind(hits, n - hits) ~ x + (1 | g)", "binomial", 25)
generalised("cbind(hits, n - hits) ~ x + (1 | g) + (1 | h)", "binomial")
generalised("cbind(hits, n - hits) ~ x + (x | g)", "cloglog", law = binomial("cloglog"))
generalised("count ~ x + offset(log(t)) + (x | g)", "poisson")
generalised("spread ~ x + offset(log(t)) + (1 | h/g)", "poisson")
generalised("spread ~ x + offset(log(t)) + (1 | g) + (1 | f:g)", "negative_binomial")

write.table(do.call(rbind, lines), "r_values.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
