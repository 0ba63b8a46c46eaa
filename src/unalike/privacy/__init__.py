"""Differential privacy and secure sums, as parts."""
