"""Sparse linear algebra for finite MDPs."""
