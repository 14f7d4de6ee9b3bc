"""What a dataset holds, for people: in the terminal and as a page."""
