"""A run folder's files as one HTML page that works offline."""
