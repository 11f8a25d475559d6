"""How unusual a response is, given a fitted mean."""
