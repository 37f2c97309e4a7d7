"""Lazy constants that know how they follow from a model's weights, so that a refit can compute them again."""
