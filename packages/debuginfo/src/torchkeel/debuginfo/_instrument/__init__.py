"""Scopes for a model's modules, and the search for its first NaN."""
