"""Skews that change what a client sees of its rows. They are lazy, and seeded for each row."""
