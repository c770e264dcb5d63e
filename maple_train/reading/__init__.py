"""The reader: from a page's latents to features in the LLM's vocabulary, in reading order."""
