"""Pictures and recordings, as arrays of one shape."""
