"""Shows people what a dataset holds, in the terminal and as an HTML page."""
