"""How unalike the clients of a federation are."""
