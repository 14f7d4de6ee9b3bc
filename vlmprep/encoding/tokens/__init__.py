"""Turns text into tokens, with the model's own tokenizer or the compiled kernel."""
