"""Calls, futures, RRefs and shutdown: all that does not depend on the backend."""
