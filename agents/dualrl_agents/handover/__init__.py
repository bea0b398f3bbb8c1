"""Handing an agent over to Stable-Baselines3."""
