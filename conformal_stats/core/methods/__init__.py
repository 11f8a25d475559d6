"""Which rows fit and which are scored."""
