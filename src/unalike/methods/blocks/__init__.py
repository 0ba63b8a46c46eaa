"""Parts and formulas that several methods share."""
