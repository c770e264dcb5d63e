"""Train a causal language model on page latents and text."""
