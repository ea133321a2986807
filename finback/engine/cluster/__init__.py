"""Starting and watching the processes and nodes of one server. It is free of torch."""
