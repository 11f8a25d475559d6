"""Working laws, under which the quantile score gives a response its place."""
