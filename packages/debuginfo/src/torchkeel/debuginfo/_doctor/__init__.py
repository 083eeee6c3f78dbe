"""Try each path that values must travel."""
