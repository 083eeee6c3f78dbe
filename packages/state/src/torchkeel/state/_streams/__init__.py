"""Iterable datasets.

Their states are opaque, so they cannot be recombined. Instead each old worker lives on as a
logical stream, which believes that the old shape still holds, and the streams are dealt to the
new workers (the consumers).
"""
