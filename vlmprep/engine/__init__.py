"""Tasks, their work files and where they run. Nothing here knows what a chat is."""
