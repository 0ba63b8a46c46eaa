"""Runs methods: one client loop, one round loop, and the stacking that makes them fast."""
