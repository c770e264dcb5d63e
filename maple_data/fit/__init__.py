"""Training the page VAE. The entry point is `maple_data.fit.run.fit_vae`."""
