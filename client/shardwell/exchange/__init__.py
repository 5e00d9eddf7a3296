"""One table in from, or out to, files that other programs read and write."""
