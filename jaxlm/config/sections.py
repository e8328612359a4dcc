"""Everything about a run besides its architecture. Each field is also a flag, and its docstring is the flag's help."""

from dataclasses import dataclass, field
from typing import Literal

from jaxlm.config.bounds import Count, Decay, Fraction, Mass, Natural, NonNegative, Positive, Seed
from jaxlm.config.model import ModelConfig
from jaxlm.errors import UserError


@dataclass(frozen=True)
class DataConfig:
    """What to read, and how it becomes rows of tokens."""

    train: tuple[str, ...] = ()
    """Sources: builtin, a path, glob or URL, or hf:NAME[:CONFIG[:SPLIT]], each with an optional @WEIGHT."""
    validation: tuple[str, ...] = ()
    """Sources to validate on. With none, the start of the training data is held out."""
    tokenizer: str = "bpe"
    """A Hub id, a folder or a tokenizer file; or bpe, to train one of model.vocab_size tokens on the data."""
    seq_len: Count = 1024
    """Tokens in a row."""
    mask_documents: bool = False
    """Keep attention within each document, and start its positions at 0."""
    column: str | None = None
    """The column or key that holds the text; for a CSV with no header, its number from 1. None: the obvious one."""
    split: Literal["file", "paragraph", "line"] = "file"
    """What counts as one document in a plain text file."""
    encoding: str | None = None
    """Encoding of text files. None: UTF-8, or UTF-16 or UTF-32 by their byte order mark."""
    pad_id: int | None = None
    """The padding in a matrix of ids. None: the tokenizer's."""
    bin_dtype: Literal["auto", "uint16", "uint32", "int32", "int64"] = "auto"
    """The type of the ids in a .bin file. auto: uint16 if the vocabulary fits, otherwise uint32."""
    shuffle_window: Natural = 2**24
    """Tokens shuffled together in the first epoch. 0: all of them, which waits until all are tokenized."""
    cache_dir: str | None = None
    """Where tokens are cached. None: $JAXLM_CACHE/tokens, by default ~/.cache/jaxlm/tokens."""


@dataclass(frozen=True)
class TrainConfig:
    """How long to train, on what batches and at what precision."""

    steps: Count = 1000
    """Optimizer steps in the whole run."""
    epochs: Positive | None = None
    """Passes over the data, in place of steps. Counts the tokens first, so it is refused for a stream."""
    stop_at: Count | None = None
    """Save and stop after this step, leaving the schedule alone. Holds for one invocation."""
    batch_size: Count = 8
    """Rows in one step, over all devices."""
    micro_batch_size: Count | None = None
    """Rows that one device works on at a time. None: chosen to fit the memory."""
    seed: Seed = 0
    """Seeds the weights and the order of the data."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Precision of the compute. auto: bf16 where the device has it. Weights and moments are always fp32."""
    remat: Literal["auto", "none", "full"] = "auto"
    """full: recompute each layer in the backward pass, to save memory. auto: only if one row would not fit."""

    @property
    def last_step(self) -> int:
        """Where this invocation ends."""
        return min(self.stop_at or self.steps, self.steps)


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, with linear warm-up and cosine decay."""

    lr: Positive = 3e-4
    """The peak learning rate."""
    warmup_steps: Natural = 100
    """Steps to reach the peak. Shrinks to a tenth of the run if it would take more than half."""
    final_lr_ratio: Fraction = 0.1
    """Where the cosine ends, as a fraction of the peak."""
    beta1: Decay = 0.9
    """Decay of the first moment."""
    beta2: Decay = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay."""
    decay_norms_and_biases: bool = False
    """Apply weight decay to norms and biases too."""
    clip_norm: NonNegative = 1.0
    """Largest global gradient norm. 0: no clipping."""


@dataclass(frozen=True)
class RouterConfig:
    """How a mixture of experts is kept in balance."""

    bias_rate: NonNegative = 1e-3
    """How far each expert's bias moves in a step, against its load."""
    balance_loss: NonNegative = 0.0
    """Weight of the sequence-wise balance loss, averaged over the layers."""
    z_loss: NonNegative = 0.0
    """Weight of the router z-loss, averaged over the layers."""


@dataclass(frozen=True)
class ParallelConfig:
    """The devices, and how the model is laid over them."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    """The kind of device. auto: the best that JAX finds."""
    device_count: Count | None = None
    """How many devices to use. None: all."""
    fsdp: Count = 1
    """Devices that share one copy of the weights and the optimizer state."""


@dataclass(frozen=True)
class KernelConfig:
    """Implementations that change the speed and not the model."""

    attention: Literal["auto", "reference", "blockwise", "cudnn"] = "auto"
    """auto: cudnn on a GPU where it passes its self-check, otherwise blockwise."""
    experts: Literal["auto", "reference", "loop", "batched"] = "auto"
    """The grouped matmul. auto: loop on a CPU, batched on a GPU."""
    loss_chunk: Count | None = None
    """Tokens whose logits exist at one time. None: 512 on a CPU, 4,096 on a GPU."""


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save. The last step is always saved."""

    every: Natural = 0
    """Steps between checkpoints. 0: not by steps."""
    every_minutes: NonNegative = 15.0
    """Minutes between checkpoints. 0: not by time."""
    keep: Count = 2
    """How many of the latest checkpoints to keep."""


@dataclass(frozen=True)
class LogConfig:
    """Metrics."""

    every: Count = 10
    """Steps between lines of metrics. The first and the last step are always logged."""


@dataclass(frozen=True)
class ValidationConfig:
    """When and how much to validate. The last step is always validated."""

    every: Natural = 500
    """Steps between validations. 0: only at the end."""
    batches: Natural = 20
    """Most batches of train.batch_size rows to score in each set. 0: the whole set."""


@dataclass(frozen=True)
class SampleConfig:
    """Text samples during training."""

    every: Natural = 500
    """Steps between samples; the last step has one too. 0: no samples."""
    prompts: tuple[str, ...] = ("The",)
    """Texts to continue."""
    max_new_tokens: Count = 64
    """Length of a sample."""
    temperature: NonNegative = 0.8
    """0 is greedy."""
    top_k: Natural = 40
    """Draw from this many of the likeliest tokens. 0: from all."""
    top_p: Mass = 1.0
    """Draw from the likeliest tokens that together have this probability."""


@dataclass(frozen=True)
class Config:
    """A whole run."""

    name: str = "run"
    """Names the run. A config file that sets none gives its own name."""
    run_dir: str | None = None
    """The run folder. None: runs/NAME."""
    init_from: tuple[str, ...] = ()
    """A model to take the architecture, the tokenizer and the weights from."""
    from_scratch: bool = False
    """Take all but the weights from that model."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    kernels: KernelConfig = field(default_factory=KernelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        self.model.check()
        if not self.data.train:
            raise UserError("There is no training data. Give --data.train a file, a folder, hf:NAME or builtin.")
        if self.data.seq_len > self.model.max_position_embeddings:
            raise UserError(
                f"data.seq_len {self.data.seq_len} is beyond the model's context of "
                f"{self.model.max_position_embeddings}. Lower it, or raise --model.max-position-embeddings."
            )
        if self.from_scratch and not self.init_from:
            raise UserError("--from-scratch needs --init-from, to name the model whose architecture it takes.")
        if len(self.init_from) > 1:
            raise UserError(f"--init-from names {len(self.init_from)} models, but a run starts from one. Choose one.")
