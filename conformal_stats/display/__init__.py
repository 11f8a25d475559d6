"""Summary tables and plots. The only importer of matplotlib, and lazily."""
