"""Agents that learn an `Objective` on networks."""
