"""Carrying out a call, and the state that it leaves."""
