"""The agents that optimise a dual objective."""
