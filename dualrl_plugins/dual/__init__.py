"""The Dual-V*, Dual-Q* and IL-Q* objectives, on tables and on networks."""
