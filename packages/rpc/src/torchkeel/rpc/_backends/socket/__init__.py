"""The default backend: Unix sockets and shared memory on one host, TCP between hosts."""
