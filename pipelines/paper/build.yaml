# The datasets of the paper's runs: a diffusers VAE on 256 px tiles, with pixels kept for the pixel loss.
# The paper's supplement does not name its VAE. The dataset records which commit of this one made it.
#
#   maple-data build --config pipelines/paper/build.yaml --pdfs pdfs/ --out data/paper-pages
#   maple-data typeset text/ --out data/blank
#   maple-data build --config pipelines/paper/build.yaml --pdfs data/blank/pdfs --out data/blank-pages
vae: black-forest-labs/FLUX.2-small-decoder
images: true
