"""Encoded images, audio and video: loading, checking and decoding."""
