"""A formula learned from one table, which then codes any other."""
