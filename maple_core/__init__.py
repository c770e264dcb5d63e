"""What both commands share: errors, output, configs, finding and reading files, child processes."""
