"""Four ways for a group's gradients to reach the tables, behind one interface."""
