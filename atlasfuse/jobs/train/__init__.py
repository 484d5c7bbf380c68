"""`train`: does once all that does not depend on a target."""
