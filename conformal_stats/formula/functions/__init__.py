"""The functions and operators that a term can use."""
