"""Tables in: frames, the kinds of column, levels and dates."""
