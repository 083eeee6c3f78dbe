"""Compare a model between ranks, through the store rather than a collective."""
