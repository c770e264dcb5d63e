"""From datasets and text files to the batches of each step."""
