"""Ways to describe a model. Each makes a Network."""
