"""The clients' data, the plan for running them, and the map over them."""
