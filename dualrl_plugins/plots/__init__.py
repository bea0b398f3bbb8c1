"""Figures. They are plain Matplotlib `Figure`s, and leave pyplot's state alone."""
