"""One page in, one result out: rendering, foreground, text and filters. No Ray, no storage."""
