"""Benchmarks. A module named after a package yields its `Figure`s from `figures()`."""
