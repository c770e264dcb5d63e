"""The LLM, the visual modules round it, and what they are trained to predict."""
