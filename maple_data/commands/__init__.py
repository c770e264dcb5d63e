"""One module for each group of commands. They parse and print; heavy imports wait until a command runs."""
