"""From the arguments of a call to its sizes and its signature."""
