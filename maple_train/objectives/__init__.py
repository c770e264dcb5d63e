"""What the LLM is asked to predict. Each objective has a file; `base` has what they must provide."""
