"""Experiments: their settings, how they run, and the folders that they leave."""
