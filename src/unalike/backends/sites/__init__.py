"""Clients that are real sites, which the coordinator reaches by letters of bytes."""
