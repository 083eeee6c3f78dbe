"""The built-in backends. They use only what a third party could."""
