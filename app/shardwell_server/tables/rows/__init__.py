"""How a table keeps and updates its rows. Only `tables` looks in here."""
