"""Simulated devices and links. Time is computed from work and bytes; nothing sleeps."""
