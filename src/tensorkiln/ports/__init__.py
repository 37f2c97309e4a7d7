"""Giving an engine other inputs and outputs than its model's: frames, other types, and padded detections."""
