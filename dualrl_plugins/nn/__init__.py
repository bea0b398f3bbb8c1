"""Building blocks for neural agents."""
