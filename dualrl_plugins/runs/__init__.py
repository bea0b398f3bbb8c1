"""One training run: its settings, its folder, and going on after an interruption."""
