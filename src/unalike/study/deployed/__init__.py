"""An experiment across real machines: the coordinator's side, and a site's."""
