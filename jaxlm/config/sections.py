"""The sections of a config other than the model, and the settings of a generation.

Each field is also a flag, and its docstring is the flag's help.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxlm.config.values import (
    Count,
    Decay,
    Fraction,
    GroupSize,
    Length,
    Mass,
    Minutes,
    Natural,
    NonNegative,
    Parts,
    Positive,
    Rows,
    Seed,
    Span,
    Split,
    Width,
    updated,
)
from jaxlm.errors import UserError

PROMPT_TASKS = ("prompt", "raw_prompt")
REWARD = "reward"
"""The name under which the weighted sum of `objective.reward` is logged."""


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """What to read, and how it becomes rows of tokens."""

    train: tuple[str, ...] = ()
    """Sources: builtin, a path, glob or URL, or hf:NAME[:CONFIG[:SPLIT]], each with an optional @WEIGHT."""
    validation: tuple[str, ...] = ()
    """Sources to validate on. With none, a sample of the training data is held out."""
    task: Literal["text", "chat", "classification", "preference", "tokenized", "prompt", "raw_prompt"] = "text"
    """What the model is trained on. text: every token. chat: the assistant's turns. classification: a label's word.
    preference: pairs of answers. tokenized: the input_ids whose labels are not -100. prompt: the model's own answers,
    for GRPO. raw_prompt: likewise, but a text does not go through the chat template."""
    labels: tuple[str, ...] = ()
    """classification: the word for each label, as in 0=bad 1=good. A label that is already a word needs no =."""
    label_column: str | None = None
    """classification: the column that holds the label. None: found by its name."""
    chat_template: str | None = None
    """chat, preference, prompt: a Jinja file that replaces the tokenizer's chat template. None: no change."""
    fields: tuple[str, ...] = ()
    """chat, preference, prompt: maps the file's keys to the standard ones, as in question=prompt speaker=role."""
    roles: tuple[str, ...] = ()
    """chat, preference, prompt: maps the file's roles to the standard ones, as in customer=user agent=assistant."""
    turns: Literal["all", "last"] = "all"
    """chat, preference: which of the assistant's turns to train on."""
    pack: bool = True
    """Pack several examples into one row. For pairs, labelled texts and prompts, the loss stays the same."""
    tokenizer: str = "bpe"
    """A Hub id, a folder or a tokenizer file; or bpe, to train one of model.vocab_size tokens on the data."""
    seq_len: Length = 1024
    """Tokens in a row. For GRPO, the longest prompt; its answer comes on top."""
    mask_documents: bool = False
    """Keep attention within each document, and start its positions at 0."""
    column: str | None = None
    """The column or key that holds the text; for a CSV with no header, its number from 1. None: detected."""
    split: Literal["file", "paragraph", "line"] = "file"
    """What counts as one document in a plain text file."""
    separator: str | None = None
    """The string between the documents of a plain text file, such as <|endoftext|>. It overrides split."""
    encoding: str | None = None
    """Encoding of text files. None: UTF-8, or UTF-16 by its byte order mark."""
    pad_id: int | None = None
    """The id that pads the rows of pre-tokenized data. None: the tokenizer's padding id."""
    bin_dtype: Literal["auto", "uint16", "uint32", "int32", "int64"] = "auto"
    """The type of the ids in a .bin file. auto: uint16 if the vocabulary fits, otherwise uint32."""
    shuffle_window: Natural = 2**24
    """Tokens shuffled together in the first epoch. 0: all of them, which waits until all are tokenized."""
    cache_dir: str | None = None
    """Where tokens are cached. None: $JAXLM_CACHE/tokens, by default ~/.cache/jaxlm/tokens."""

    @property
    def sides(self) -> int:
        """The rows of a batch for each unit of `train.batch_size`. A preference pair is one unit, with two rows."""
        return 2 if self.task == "preference" else 1

    @property
    def packs_examples(self) -> bool:
        return self.task in ("chat", "tokenized") and self.pack

    @property
    def packs_batches(self) -> bool:
        """Whether a batch counts records, which each step then packs into as few rows as they need."""
        return self.task in ("preference", "classification", *PROMPT_TASKS) and self.pack

    @property
    def has_turns(self) -> bool:
        return self.task in ("chat", "preference", "prompt")

    @property
    def samples_answers(self) -> bool:
        """Whether the records are only prompts, and the model trains on its own answers to them."""
        return self.task in PROMPT_TASKS


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    """What a step minimises."""

    kind: Literal["cross_entropy", "dpo", "distill", "grpo"] = "cross_entropy"
    """dpo: prefer the chosen answer of each pair. distill: match a teacher. grpo: learn from a reward."""
    loss: Literal["sigmoid", "ipo", "apo_zero"] = "sigmoid"
    """dpo: the loss on a pair's two rewards."""
    beta: Positive = 0.1
    """dpo: an answer's reward is beta times the log of the model's probability over the reference's."""
    reference: str | None = None
    """dpo, grpo: the frozen model to compare with. None: the model as it starts."""
    teacher: str | None = None
    """distill: the frozen model to match. It may be of any family and size, but needs the same tokenizer."""
    mix: Fraction = 0.0
    """distill: 0 is the forward KL, 1 the reverse KL, and a value between is the generalised Jensen-Shannon loss."""
    temperature: Positive = 1.0
    """distill: divides both models' logits in the divergence. grpo: the temperature at which answers are sampled."""
    cross_entropy: Fraction = 0.0
    """distill: the share of the loss that is the cross-entropy on the data."""
    on_policy: Fraction = 0.0
    """distill: the fraction of steps that train on the student's own samples."""
    sample_tokens: Length = 128
    """distill, grpo: the maximum number of tokens in a sampled answer."""
    reward: tuple[str, ...] = ()
    """grpo: the scorers whose sum is an answer's reward. They are the same as for validation.score."""
    reward_weights: tuple[float, ...] = ()
    """grpo: a weight for each of those scorers. Empty: 1 for each."""
    group_size: GroupSize = 8
    """grpo: the number of answers to sample for each prompt."""
    normalization: Literal["dapo", "dr_grpo"] = "dapo"
    """grpo: dapo divides the loss by the step's answer tokens, and a reward by its group's standard deviation. dr_grpo
    divides the loss by the number of answers times sample_tokens, and does not divide the rewards."""
    mask_cut: bool = False
    """grpo: do not train on an answer that was cut at sample_tokens. Its reward still counts in its group's mean."""
    kl_weight: NonNegative = 0.0
    """grpo: the weight of a KL penalty against the reference, which TRL calls beta. 0: there is no reference."""

    @property
    def reward_names(self) -> list[str]:
        """The names under which the rewards are logged: `is_polite` for `mine.py:is_polite`."""
        return [entry.rpartition(":")[2] for entry in self.reward] if self.kind == "grpo" else []


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """A small addition that is trained while the model from init_from stays frozen."""

    kind: Literal["none", "lora", "prompt"] = "none"
    """none: the whole model is trained."""
    rank: Width = 8
    """lora: the rank of each update."""
    alpha: Positive = 16.0
    """lora: an update is scaled by alpha / rank."""
    targets: tuple[str, ...] = ()
    """lora: the projections to adapt, such as q_proj and v_proj. Empty or all-linear: all inside the layers."""
    modules_to_save: tuple[str, ...] = ()
    """lora: modules to train whole, such as embed_tokens, lm_head or norm."""
    tokens: tuple[str, ...] | None = None
    """lora: tokens whose rows in the embedding and the head are trained. None: those that are new to the base."""
    length: Length = 16
    """prompt: the number of vectors."""
    init_text: str | None = None
    """prompt: start from this text's embeddings, repeated or cut to the length. None: from a seeded normal draw."""
    init_embeddings: Literal["first", "mean", "chunks"] = "first"
    """prompt: take init_text's embeddings from the first model, as the mean of all models, or as a chunk from each."""
    init_models: tuple[str, ...] = ()
    """prompt: the models to take init_text's embeddings from. Empty: those of init_from."""
    init_prompt: str | None = None
    """prompt: start from a saved prompt: a run, a PEFT folder or a .pt file. It overrides init_text."""

    @property
    def prompt_length(self) -> int:
        return self.length if self.kind == "prompt" else 0


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """How long to train, on what batches and at what precision."""

    steps: Count = 1000
    """Optimizer steps in the whole run."""
    epochs: Positive | None = None
    """Passes over the data, in place of steps. Counts the tokens first, so it is refused for a stream."""
    tokens: Count | None = None
    """A budget of tokens for the whole run, in place of steps. Padding counts too."""
    minutes: Minutes | None = None
    """A budget of time, in place of steps. A few steps are timed once, to turn it into a number of steps."""
    stop_at: Count | None = None
    """Save and stop after this step, without changing the schedule. It is not stored for a resume."""
    batch_size: Rows = 8
    """Rows in one step, over all devices. A preference pair counts as one, and so does a prompt with its answers."""
    micro_batch_size: Rows | None = None
    """Rows that one device works on at a time, or as many tokens of packed pairs. None: chosen to fit the memory."""
    seed: Seed = 0
    """Seeds the weights and the order of the data."""
    zero_init_outputs: bool = False
    """Start each o_proj, out_proj and down_proj at zero, so that a new layer passes its input through."""
    freeze: tuple[str, ...] = ()
    """Weights to leave as they start, by name or pattern, such as embed_tokens.* or layers.0.*."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The compute precision. auto: bf16 where it is faster, and fp16 on a GPU without bf16. A resume keeps it."""
    remat: Literal["auto", "none", "full"] = "auto"
    """full: recompute each layer in the backward pass, to save memory. auto: only if one row would not fit."""
    layers: Literal["auto", "scan", "unroll"] = "auto"
    """scan: compile repeated layers once, so a run starts sooner. unroll: faster steps. auto: scan for a short run."""
    max_skipped_steps: Natural = 10
    """A step whose loss or gradient is not finite is skipped. After more than this many in a row, the run stops."""
    deterministic: bool = False
    """Use only GPU kernels that give the same bits every time, at some cost in speed. A CPU always does."""

    @property
    def last_step(self) -> int:
        """The step after which this command stops."""
        return min(self.stop_at or self.steps, self.steps)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """How gradients become updates."""

    kind: Literal["adamw", "muon"] = "adamw"
    """muon: Muon for the matrices inside the layers, and AdamW for the rest."""
    lr: Positive = 3e-4
    """The peak learning rate."""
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
    no_decay: tuple[str, ...] = ()
    """Further parameters to exclude from weight decay, by name or pattern, such as embed_tokens.weight."""
    clip_norm: NonNegative = 1.0
    """Largest global gradient norm. 0: no clipping."""
    muon_momentum: Decay = 0.95
    """Decay of Muon's Nesterov momentum."""
    muon_lr_ratio: Positive = 1.0
    """Muon's learning rate is lr times this."""
    muon_weight_decay: NonNegative | None = None
    """The weight decay of Muon's matrices. None: weight_decay."""
    muon_scaling: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How Muon's step grows with a matrix's shape, as torch's adjust_lr_fn. The default matches AdamW's step."""

    @property
    def decay_of_muon(self) -> float:
        return self.weight_decay if self.muon_weight_decay is None else self.muon_weight_decay


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """How the learning rate moves."""

    kind: Literal["cosine", "linear", "constant", "wsd", "one_cycle"] = "cosine"
    """wsd: warm up, hold the peak, then decay. one_cycle: torch's OneCycleLR, which has its own warm-up."""
    warmup: Span = 100
    """Steps to reach the peak rate; a value below 1 is a fraction of the run. If a number of steps would take more than
    half of the run, the warm-up is shortened to 10% of the run."""
    final_ratio: Fraction = 0.1
    """Where cosine, linear and wsd end, as a fraction of the peak."""
    decay: Span = 0.2
    """wsd: steps of the decay at the end; a value below 1 is a fraction of the run."""
    shape: Literal["auto", "cosine", "linear"] = "auto"
    """The curve of wsd's decay and of one_cycle's phases. auto: linear for wsd, cosine for one_cycle."""
    pct_start: Split = 0.3
    """one_cycle: the fraction of the steps in which the rate rises."""
    div_factor: Positive = 25.0
    """one_cycle: the first rate is the peak divided by this."""
    final_div_factor: Positive = 1e4
    """one_cycle: the last rate is the first divided by this."""
    three_phase: bool = False
    """one_cycle: fall back to the first rate as fast as it rose, and only then to the last."""


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How a mixture of experts is kept in balance."""

    bias_rate: NonNegative = 1e-3
    """How far each expert's routing bias moves in a step: down if it is overloaded, and otherwise up."""
    balance_loss: NonNegative = 0.0
    """Weight of the sequence-wise balance loss, averaged over the layers."""
    z_loss: NonNegative = 0.0
    """Weight of the router z-loss, averaged over the layers."""


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The devices, and how the model is laid over them."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The kind of device. auto: the best that JAX finds."""
    device_count: Count | None = None
    """How many devices to use, over all hosts. None: all."""
    fsdp: Count = 1
    """Devices that share one copy of the weights and the optimizer state."""
    fsdp_gather: Literal["auto", "step", "layer"] = "auto"
    """Whether FSDP gathers all weights once a step, which communicates less, or layer by layer, which needs less
    memory. auto: by layer if that saves at least a third of the memory."""
    coordinator: str | None = None
    """HOST:PORT of host 0. None: from Slurm or Open MPI."""
    host_count: Count | None = None
    """Processes in the run. None: from Slurm or Open MPI, and otherwise one."""
    host_rank: Natural | None = None
    """The rank of this process, from 0."""
    timeout_seconds: Count = 900
    """With several hosts, the longest wait for the others at the start, and for a step, a compilation or a save."""


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """Implementations that change the speed and not the model."""

    attention: str = "auto"
    """cudnn, cudnn_mask, splash, blockwise or reference. auto: the first of these that works on the device."""
    experts: str = "auto"
    """dense, triton, ragged, batched, loop or reference. auto: the first of these that suits the model and device."""
    loss_chunk: Length | None = None
    """Tokens whose logits exist at one time. None: 128 to 512 on a CPU, and 2,048 to 8,192 elsewhere."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When to save, and what to keep. The last step of each stage is always saved and kept."""

    every: Natural = 0
    """Steps between checkpoints. 0: not by steps."""
    every_epochs: NonNegative = 0.0
    """Passes over the data between checkpoints. Counts the tokens first. 0: not by epochs."""
    every_minutes: NonNegative = 15.0
    """Minutes between checkpoints. 0: not by time."""
    keep: Count = 2
    """How many of the latest checkpoints to keep."""
    keep_best: Natural = 1
    """How many of the best checkpoints to keep as well. A step is saved if its score is among the best."""
    best_metric: str | None = None
    """The logged metric that says which are best. None: the loss (in GRPO, the reward) on the first validation set."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether the lowest or the highest value of best_metric is best. auto: max for a scorer, and otherwise min."""
    mirror: str | None = None
    """An s3:// or other fsspec URL to copy checkpoints and logs to. A run that is there already is resumed."""


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """Metrics."""

    every: Count = 10
    """Steps between lines of metrics. The first and the last step are always logged."""
    layer_norms: bool = False
    """Log the norm of each layer's weights and of its gradient."""


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Weights & Biases. It is on when there is a project."""

    project: str | None = None
    """The project to log to."""
    entity: str | None = None
    """The team or user. None: that of the API key."""
    name: str | None = None
    """The name shown. None: that of the run folder."""
    tags: tuple[str, ...] = ()
    """Tags of the run."""
    offline: bool = False
    """Write into the run folder alone, for `wandb sync` to upload later."""
    code: bool = False
    """Upload jaxlm's source and the config file as an artifact."""
    checkpoints: Literal["none", "kept", "all"] = "none"
    """Upload as artifacts the checkpoints that are kept when the command ends, or all as they are saved."""


BUILT_IN_SCORERS = ("exact_match", "contains", "number", "valid_json", "json_match")


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """When and how much to validate. The last step is always validated."""

    every: Natural = 500
    """Steps between validations. 0: only at the end."""
    tokens: Count | None = 2**16
    """The maximum number of tokens to score in each set, rounded up to whole rows. None: use batches."""
    batches: Natural = 20
    """If given, it replaces tokens: the maximum number of batches to score in each set. 0: the whole set."""
    at_start: bool = False
    """Validate before the first step too."""
    score: tuple[str, ...] = ()
    """Scorers of greedy answers: exact_match, contains, number, valid_json, json_match, or FILE.py:FUNCTION."""
    answers: Natural = 256
    """The maximum number of records to answer in each set, for the scorers. 0: all."""
    max_new_tokens: Count | None = None
    """The maximum length of those answers. None: twice the longest reference, and at least 100. For GRPO, it is
    objective.sample_tokens."""

    def max_rows(self, batch_size: int, seq_len: int) -> int:
        """The maximum number of rows to score in each set. 0 means all of them."""
        if self.tokens is None or self.batches != ValidationConfig.batches:
            return self.batches * batch_size
        return math.ceil(self.tokens / seq_len)


@dataclass(frozen=True, kw_only=True)
class SampleConfig:
    """Text samples during training."""

    every: Natural = 500
    """Steps between samples; the last step has one too. 0: no samples."""
    prompts: tuple[str, ...] = ("The",)
    """Texts to continue, in turn. If there are none, chats, pairs and GRPO take prompts of the validation set."""
    prefix_tokens: Natural = 0
    """Continue this many tokens of validation text, from one row after another, in place of the prompts."""
    count: Parts = 1
    """Samples each time."""
    max_new_tokens: Length = 64
    """Length of a sample."""
    temperature: NonNegative = 0.8
    """0 is greedy."""
    top_k: Natural = 40
    """Draw from this many of the likeliest tokens. 0: from all."""
    top_p: Mass = 1.0
    """Draw from the likeliest tokens that together have this probability."""


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    """Ways to look inside a run. They are not stored for a resume."""

    nans: bool = False
    """Stop at the first step that is not finite, and name the operation that made the NaN."""
    profile_steps: Natural = 0
    """Write a profiler trace of this many steps to profile/ in the run folder, after two that warm up."""


_IN_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: Count = 100
    """The maximum number of tokens to generate for each prompt."""
    temperature: NonNegative = 0.8
    """0 is greedy."""
    top_k: Natural = 0
    """Draw from this many of the likeliest tokens. 0: from all."""
    top_p: Mass = 1.0
    """Draw from the likeliest tokens that together have this probability."""
    seed: Seed = 0
    """The same seed and prompt give the same text."""
    min_p: Fraction = 0.0
    """Draw from the tokens that are at least this fraction as likely as the likeliest."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes tokens that are already in the prompt or the text less likely, as in transformers."""
    stop: tuple[str, ...] = ()
    """End the text before the first of these strings."""


def stated_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the fields of `Sampling` that a model's generation_config.json sets."""
    stated = {
        name: generation_config[name] for name in _IN_GENERATION_CONFIG if generation_config.get(name) is not None
    }
    if generation_config.get("do_sample") is False:
        stated["temperature"] = 0
    elif generation_config.get("do_sample"):
        stated.setdefault("temperature", 1)
    if stated.get("top_k") == -1:  # vLLM's word for all tokens
        stated["top_k"] = 0
    try:
        checked = updated(Sampling(), stated)
    except UserError as error:
        raise UserError(f"In the model's generation_config.json, {error}") from None
    return {name: getattr(checked, name) for name in stated}
