"""Patch a scheduler's request with what a `Role` has no field for."""
