"""Clients, or whole runs, on the workers of a Ray cluster."""
