"""The parameter that each table has in the trainer, and its gradient."""
