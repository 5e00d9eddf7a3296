"""The modules whose rows live in tables."""
