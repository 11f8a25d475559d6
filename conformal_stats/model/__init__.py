"""A call, its columns, and the state that fitting it leaves."""
