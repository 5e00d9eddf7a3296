"""What a client knows of a cluster: how to reach it, and which tables it has."""
