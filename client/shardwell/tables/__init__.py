"""Tables as a trainer sees them: handles, and the planner that carries their rows."""
