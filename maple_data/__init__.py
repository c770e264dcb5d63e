"""Turn PDFs into datasets of page latents."""
