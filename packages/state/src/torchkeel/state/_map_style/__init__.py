"""Map-style datasets, where the consumed samples are a prefix of one order."""
