"""What both commands share: errors, the terminal, config files and text files."""
