"""Generating text with a language model's engine. Like the runtime, it needs no compiler."""
