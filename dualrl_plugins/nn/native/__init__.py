"""Tensor work of fixed shapes, planned once and then run as machine code, with no dispatch in between."""
