"""Learns what a chat template writes, renders chats with it, and finds the assistant's turns in the text."""
