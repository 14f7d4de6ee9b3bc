"""Boxes and points: their marks in a chat, their place on an image, and the text that each model has for them."""
