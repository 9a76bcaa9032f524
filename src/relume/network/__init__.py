"""Layouts, geometry and the plan: the topology as plain data, with no array library."""
