"""Private: arrays, compilation and launching. Knows no operator and no framework."""
