"""Finite MDPs and their exact solution."""
