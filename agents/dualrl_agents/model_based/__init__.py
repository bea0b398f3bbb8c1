"""Agents that learn a model of the env and plan in it."""
