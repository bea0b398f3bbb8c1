"""Checks, files, spaces and the plugin registry."""
