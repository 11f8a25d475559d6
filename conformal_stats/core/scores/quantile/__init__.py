"""The quantile score: a response's place in a working law."""
