"""A call, and how it reads a table into rows."""
