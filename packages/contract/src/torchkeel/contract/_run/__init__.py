"""`torchkeel-contract run`: become the script, and watch it and the processes that it starts."""
