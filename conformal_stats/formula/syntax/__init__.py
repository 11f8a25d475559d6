"""From a formula's text to its terms, and to Python code for each variable."""
