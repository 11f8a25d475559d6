"""Coverage along a formula."""
