"""Running the passes for one value of decisions, and searching over such values."""
