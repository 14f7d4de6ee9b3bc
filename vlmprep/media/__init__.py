"""Loads, checks and decodes images, audio and video."""
