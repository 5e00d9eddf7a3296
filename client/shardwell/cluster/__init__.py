"""A client's view of a cluster: how to connect to it, and which tables it has."""
