"""Returns, from episodes, models and logs."""
