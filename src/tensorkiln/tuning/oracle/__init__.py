"""The tuner's oracle: single elements of a kernel's result, in float64, with the roundings that a tactic may make."""
