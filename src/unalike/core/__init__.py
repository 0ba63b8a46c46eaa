"""The vocabulary that methods are written in. Nothing here reads a file or a socket."""
