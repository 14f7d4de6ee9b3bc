"""Chats to samples: the model's own template, its tokens, and labels on what the assistant must generate."""
