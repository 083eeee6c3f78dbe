"""Frames, keys and scopes: the values of this thread or task."""
