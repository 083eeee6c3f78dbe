"""Content-addressed copies of a directory, and the store that holds them."""
