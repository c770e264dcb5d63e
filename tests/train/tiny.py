"""Tiny real models, a tokenizer made on the spot, and pages to train them on."""

import hashlib
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from maple_data.dataset import Page, write_dataset
from maple_data.vae import load_vae
from maple_train.config import TrainConfig
from maple_train.objectives.base import Setup
from maple_train.objectives.loading import objective_class

WORDS = "the a page tile cell proof lemma sum of is prime number every and we show that holds for all"
VOCABULARY = 384
MAR = {"width": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "head_width": 32, "head_layers": 1}
_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
SHAPES = {
    "llama": _LLAMA_LIKE,
    "qwen2": _LLAMA_LIKE | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024},
}
"""Llama has an output layer of its own; Qwen2 and GPT-2 tie it to the embeddings. GPT-2 has dropout."""


def sentence(seed, words=40):
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), words)) + "."


def make_tokenizer():
    """Byte-level BPE, so that any text can be written in it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([sentence(seed) for seed in range(20)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def make_llm(kind, attention=None, **shape):
    shape = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0} | SHAPES.get(kind, {}) | shape
    config = transformers.AutoConfig.for_model(kind, **shape)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def save_llm(kind, folder, **shape):
    make_llm(kind, **shape).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_page(seed, channels=8, cells=60, tiles=(2, 2), cell=16, document=0, number=0):
    """A page of independent standard normal latents at random places."""
    random = np.random.default_rng(seed)
    rows, columns = (count * 256 // cell for count in tiles)
    places = np.sort(random.choice(rows * columns, cells, replace=False))
    return Page(
        latents=random.standard_normal((cells, channels)).astype(np.float16),
        pos_2d=np.stack(np.divmod(places, columns), axis=1),
        background=np.full((rows, columns, 3), 255, np.uint8),
        size=(columns * cell - 5, rows * cell - 3),
        text=sentence(seed, 10 + seed % 50),
        source=f"document-{document}.pdf",
        number=number,
        doc_id=hashlib.sha256(str(document).encode()).hexdigest(),
    )


def save_dataset(folder, documents=10, pages=3, vae="page", images=False, seed=0, **changes):
    """Pages of ruled lines, encoded by a real VAE. `changes` replace fields of every page."""
    model, made = load_vae(vae), []
    for index in range(documents * pages):
        document, number = divmod(index, pages)
        cells = 30 + 7 * (index % 9)
        page = make_page(1000 * seed + index, 1, cells, (2, 2), model.cell, document + 100 * seed, number)
        mask = np.zeros(page.grid, bool)
        mask[tuple(page.pos_2d.T)] = True
        pixels = np.full((512, 512, 3), 255, np.uint8)
        pixels[:: 3 + index % 5] = 0
        pixels[~mask.repeat(model.cell, 0).repeat(model.cell, 1)] = 255
        png = io.BytesIO()
        if images:
            Image.fromarray(pixels[: page.size[1], : page.size[0]]).save(png, "PNG")
        fields = {"latents": model.encode(pixels, mask), "png": png.getvalue() or None}
        made.append(Page(**vars(page) | fields | changes))
    write_dataset(made, folder, vae=vae)
    return folder


def make_objective(channels=8, cell=16, vae=None, loss=None, **options):
    """A built-in objective with fresh weights, for the tiny LLMs."""
    values = settings("llm", "pages", "run", objective=options, loss=loss or {})
    config = TrainConfig.model_validate(values)
    return objective_class(config.objective.kind)(
        Setup(config, cell, channels, 32, 32, VOCABULARY, 1024, make_tokenizer(), vae)
    )


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settings(llm, dataset, output, **sections):
    """A config as plain values. A mapping in `sections` is merged into the section of that name."""
    values = {
        "output": str(output),
        "model": {"llm": str(llm), "mar": MAR},
        "data": {"pages": str(dataset)},
        "batch": {"tokens": 160},
        "optimizer": {"lr": 1e-3},
        "validation": {"samples": 0},
        "runtime": {"device": "cpu", "precision": "fp32", "peak_tflops": 0.1},
        "stages": [{"kind": "warmup", "steps": 2}, {"kind": "joint", "steps": 4}],
    }
    for name, value in sections.items():
        values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
    return json.loads(json.dumps(values, default=str))
