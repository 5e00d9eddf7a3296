"""The client side of tables: handles, and the planner that executes their pulls and pushes."""
