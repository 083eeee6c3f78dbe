"""From a rendezvous address to a running agent, on all ranks or on none."""
