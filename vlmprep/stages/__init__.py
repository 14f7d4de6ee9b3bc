"""The steps of the pipeline. They join sources, chat, store and engine."""
