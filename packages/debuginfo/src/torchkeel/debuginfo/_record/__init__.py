"""Write this process's record."""
