"""How a table stores and updates rows in memory. Only `storage` imports this package."""
