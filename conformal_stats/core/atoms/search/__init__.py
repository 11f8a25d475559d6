"""Selection among the sorted scores of several folds."""
