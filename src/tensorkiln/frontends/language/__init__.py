"""The front end for causal language models: a decoder, with the rest of a generation step around it."""
