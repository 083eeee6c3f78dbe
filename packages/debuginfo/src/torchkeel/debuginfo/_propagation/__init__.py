"""Adapters that take values to other threads, tasks and processes."""
