"""Choosing each kernel's tactic: rank, compile, check, time and remember."""
