"""Files and named sets as a `Dataset`, and its rows dealt to clients as a `Federation`."""
