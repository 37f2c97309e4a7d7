"""The op builders: tensor operations as typed primitives. Every front end lowers through these.

They raise ModelError for operands that don't fit, with a phrase that the caller prefixes with the layer.
"""
