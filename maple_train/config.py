"""Every setting of a training run, declared once. `maple-train init` and the docs describe them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from maple_core.settings import Section, nearest

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Decay = Literal["none", "cosine", "linear"]
StageKind = Literal["warmup", "joint", "text", "sft"]

TEXT_LAYER = "pages"
"""As a source of text: the text layer of `data.pages`."""


class MarShape(Section):
    """The size of f_MAR, g_MAR and the diffusion head."""

    width: Count
    heads: Count
    encoder_layers: Count
    decoder_layers: Count
    head_width: Count
    head_layers: Count

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (8 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 8 x heads ({8 * self.heads}).")
        return self


MAR_PRESETS = {
    name: MarShape(**dict(zip(MarShape.model_fields, sizes, strict=True)))
    for name, sizes in {
        "tiny": (128, 4, 2, 2, 256, 2),
        "small": (384, 6, 6, 6, 512, 4),
        "base": (768, 12, 12, 12, 1024, 6),
        "large": (1024, 16, 16, 16, 1280, 8),
        "huge": (1280, 16, 20, 20, 1536, 12),
    }.items()
}


class Lora(Section):
    rank: Count = 16
    """Rank of each adapter."""
    alpha: Positive = 32
    """An adapter's output is scaled by alpha / rank."""
    targets: tuple[Name, ...] | None = None
    """Names of the layers to adapt. Default: every linear layer but the output layer."""


class ModelConfig(Section):
    llm: Name | None = None
    """Any Hugging Face causal language model: a hub id or a folder."""
    revision: Name | None = None
    """The hub branch, tag or commit of llm."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own Python code."""
    start_from: Name | None = None
    """An earlier run, or one of its checkpoints or snapshots, whose weights this run starts from."""
    mar: MarShape = MAR_PRESETS["tiny"]
    """Size of the visual modules: tiny, small, base, large or huge."""
    context: Annotated[int, Field(ge=2)] | None = None
    """Longest sequence, in tokens. Default: the model's own limit, up to 4096."""
    attention: Literal["sdpa", "eager"] | None = None
    """Force one of transformers' attention implementations. Default: the fastest that is correct."""
    lora: Lora | None = None
    """Train low-rank adapters, such as {rank: 16, alpha: 32}, in place of the LLM's own weights."""

    @field_validator("mar", mode="before")
    @classmethod
    def _preset(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in MAR_PRESETS:
            raise ValueError(f"{value!r} is not a preset. {nearest(value, list(MAR_PRESETS))}")
        return MAR_PRESETS[value] if isinstance(value, str) else value


class Objective(Section):
    kind: Literal["masked", "next", "literal"] = "masked"
    """masked predicts hidden cells, next the following cell; literal is a control that can copy."""
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """Share of a page's foreground cells that masked hides."""
    use_llm: bool = True
    """false takes the LLM out of the image path, as an ablation."""
    noise_draws: Count = 4
    """Diffusion noise draws for each predicted cell."""
    pixel_tiles: Count | None = None
    """Tiles that the pixel loss decodes in a step. Default: all; with a diffusers VAE, 2 per 8192 tokens."""


class LossWeights(Section):
    text: NonNegative = 1.0
    """Weight of the cross-entropy on text."""
    diff: NonNegative = 1.0
    """Weight of the diffusion loss on latents."""
    pix: NonNegative = 0.2
    """Weight of the squared error on pixels. 0 skips the VAE's decoder."""


class Source(Section):
    path: Name
    weight: Positive | None = None
    """This source's share of the tokens, relative to the others. With no weights, shares follow size."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": str(value)} if isinstance(value, str | Path | int) else value

    @field_validator("path", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value


class TextSource(Source):
    field: Name | None = None
    """The column that holds the text. Default: text, else content."""
    subset: Name | None = None
    """A hub dataset's configuration."""
    split: Name = "train"
    """A hub dataset's split."""
    limit: Count | None = None
    """Read only this many documents."""


def _listed(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else [value]


class DataConfig(Section):
    pages: Annotated[tuple[Source, ...], BeforeValidator(_listed)] = ()
    """Datasets made by maple-data build: a folder, a URL or hf://datasets/user/name, or a list of them."""
    text: Annotated[tuple[TextSource, ...], BeforeValidator(_listed)] = ()
    """Files, folders, globs, hub datasets, or pages (the default), which is their text layer."""
    sft: Annotated[tuple[TextSource, ...], BeforeValidator(_listed)] = ()
    """Rows with messages, or with a prompt and an answer, for sft stages."""
    cache: Path | None = None
    """Where tokenised text is kept. Default: under $MAPLE_CACHE, else ~/.cache/maple."""

    @property
    def text_sources(self) -> tuple[TextSource, ...]:
        return self.text or ((TextSource(path=TEXT_LAYER),) if self.pages else ())


class BatchConfig(Section):
    tokens: Annotated[int, Field(ge=2)] = 2048
    """LLM tokens per optimiser step, over all processes."""
    micro_tokens: Count = 4096
    """Tokens per forward pass; gradients accumulate up to a step. Lower it to save memory."""


class OptimizerConfig(Section):
    lr: NonNegative | None = None
    """Learning rate of the LLM. Default: 1e-5, or 1e-4 with LoRA."""
    visual_lr: NonNegative | None = None
    """Learning rate of the visual modules. Default: 2e-3 for tiny, falling to 1e-4 from base up."""
    warmup_steps: Natural = 5
    """Steps of linear learning-rate warm-up at the start of each stage."""
    decay: Decay = "none"
    """After the warm-up: none (constant), cosine or linear."""
    final_lr_ratio: Share = 0.1
    """Where a decay ends, as a share of the learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: NonNegative = 0.02
    """AdamW's weight decay, on weight matrices only."""
    clip: Positive = 1.0
    """Largest gradient norm."""


class Stage(Section):
    kind: StageKind
    steps: Count | None = None
    epochs: Positive | None = None
    """Passes over the stage's pages (warmup, joint), text or sft rows, in place of steps."""
    image_ratio: Share = 2 / 3
    """The paper's rho: the chance that a joint step is an image batch."""
    lr: NonNegative | None = None
    """Replaces optimizer.lr. In warmup, which trains only the visual modules, it is their rate."""
    visual_lr: NonNegative | None = None
    warmup_steps: Natural | None = None
    decay: Decay | None = None

    @property
    def shares(self) -> dict[str, float]:
        """The streams that the stage draws from, each with its share of the steps; the main one first."""
        if self.kind == "joint":
            both = {"image": self.image_ratio, "text": 1 - self.image_ratio}
            return {stream: share for stream, share in both.items() if share > 0}
        return {"image" if self.kind == "warmup" else self.kind: 1.0}

    @property
    def trains_llm(self) -> bool:
        return self.kind != "warmup"


class CheckpointConfig(Section):
    every: Count = 100
    """Steps between checkpoints. One is also saved at each stage's end, and on Ctrl-C or SIGTERM."""
    keep: Count = 2
    """How many of the latest checkpoints are kept."""
    snapshot_every: Count | None = None
    """Steps between weights-only snapshots, which are all kept. Step 0 and stage ends always get one."""


class ValidationConfig(Section):
    every: Count = 100
    """Steps between validations. There is also one at each snapshot."""
    fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.02
    """Share of the documents held out. 0 turns validation off."""
    tokens: Count | None = None
    """Held-out tokens scored of each kind. Default: twice batch.tokens, up to 131072."""
    samples: Natural = 1
    """Held-out pages sampled from noise, and saved as pictures, at each validation."""


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a CUDA GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Of the arithmetic; trained weights are fp32. auto is bf16 where the device has it."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun: ddp copies the model to each process, fsdp shards it."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: far less memory for a third more arithmetic."""
    compile: bool = False
    """Compile each block with torch.compile."""
    deterministic: bool = True
    """On a GPU, use only kernels that repeat bit for bit, which exact resuming needs."""
    peak_tflops: Positive | None = None
    """One device's peak, for MFU. Default: its rate on a large matrix product, measured at start-up."""


class LoggingConfig(Section):
    tensorboard: bool = False
    """Also write metrics to tensorboard/ in the output folder."""
    wandb: Name | None = None
    """Also send metrics to this Weights & Biases project."""


class TrainConfig(Section):
    output: Path
    """The run's folder. Running the same command again resumes it."""
    seed: Natural = 0
    """Decides initial weights, sample order, masks and noise."""
    model: ModelConfig
    data: DataConfig
    stages: Annotated[tuple[Stage, ...], Field(min_length=1)]
    batch: BatchConfig = BatchConfig()
    objective: Objective = Objective()
    loss: LossWeights = LossWeights()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    logging: LoggingConfig = LoggingConfig()

    def uses(self, stream: str) -> bool:
        """Whether any stage trains on `image`, `text` or `sft` batches."""
        return any(stream in stage.shares for stage in self.stages)
