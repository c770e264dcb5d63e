"""Work on a single page: rendering, foreground, text and filters. Imports neither Ray nor storage."""
