"""Training the page VAE. `maple_data.fit.run.fit_vae` is the one call.

Rendering workers import this package, so it imports nothing itself.
"""
