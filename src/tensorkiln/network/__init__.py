"""A model as named, editable layers: what front ends make, and what lowering turns into a graph."""
