"""Running tasks, here or on a cluster, and resuming them. Nothing here knows what a chat is."""
