"""`torchkeel-run`: torchrun, with an agent that watches its workers."""
