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
    """The data to train and validate on, and how it is cut into rows. A row is one sequence of a batch."""

    train: tuple[str, ...] = ()
    """The data to train on: files, folders, globs, URLs, a Hub data set as hf:NAME[:CONFIG[:SPLIT]], or builtin for a
    small offline text. To mix sources in set proportions, add weights, as in books/@3 code/@1."""
    validation: tuple[str, ...] = ()
    """The data to validate on. If there is none, a sample of the training data is held out."""
    task: Literal["text", "chat", "classification", "preference", "tokenized", "prompt", "raw_prompt"] = "text"
    """What the model learns. With text, it learns every token; with chat, the assistant's turns; with classification, a
    word for each label; with preference, to prefer one of two answers; and with tokenized, the input_ids whose labels
    are not -100. GRPO uses prompt, or raw_prompt to leave out the chat template."""
    labels: tuple[str, ...] = ()
    """For classification, the word that stands for each label, as in 0=bad 1=good. If the labels are words already,
    just list them."""
    label_column: str | None = None
    """For classification, the column that holds the label. By default, jaxlm finds it by its name."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    fields: tuple[str, ...] = ()
    """Tells jaxlm what the keys of your chats, pairs or prompts mean, as in question=prompt speaker=role."""
    roles: tuple[str, ...] = ()
    """Tells jaxlm what the roles in your chats mean, as in customer=user agent=assistant."""
    turns: Literal["all", "last"] = "all"
    """Whether to train on all of the assistant's turns in a chat, or only on the last."""
    pack: bool = True
    """Put several short records into one row, so that little of a batch is padding. They do not attend to each
    other."""
    tokenizer: str = "bpe"
    """The tokenizer, as a Hub id, a folder or a file. With bpe, jaxlm trains a new one of model.vocab_size tokens on
    the data."""
    seq_len: Length = 1024
    """The number of tokens in a row. For GRPO, it limits only the prompt, and the answer is added to it."""
    mask_documents: bool = False
    """For running text, keep the documents in a row from attending to each other, and start each at position 0."""
    column: str | None = None
    """The column or key that holds the text. For a CSV file without a header, give its number, counted from 1. By
    default, jaxlm finds it."""
    split: Literal["file", "paragraph", "line"] = "file"
    """What counts as one document in a plain text file."""
    separator: str | None = None
    """A string that separates the documents in a plain text file, such as <|endoftext|>."""
    encoding: str | None = None
    """The encoding of the text files. The default is UTF-8, or UTF-16 if a file begins with its byte order mark."""
    pad_id: int | None = None
    """The id that pads the rows of data that is tokenized already. The default is the tokenizer's padding id."""
    bin_dtype: Literal["auto", "uint16", "uint32", "int32", "int64"] = "auto"
    """The type of the ids in a .bin file. auto means uint16 if the vocabulary fits that, and otherwise uint32."""
    shuffle_window: Natural = 2**24
    """How many tokens are shuffled together in the first epoch. With 0, all are, so training waits until all the data
    is tokenized."""
    cache_dir: str | None = None
    """The folder in which tokenized data is cached. The default is $JAXLM_CACHE/tokens, or ~/.cache/jaxlm/tokens."""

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
    """The loss that training minimises."""

    kind: Literal["cross_entropy", "dpo", "distill", "grpo"] = "cross_entropy"
    """cross_entropy predicts the next token. dpo prefers the chosen answer of each pair, distill imitates a teacher
    model, and grpo learns from a reward function."""
    loss: Literal["sigmoid", "ipo", "apo_zero"] = "sigmoid"
    """For DPO, the variant of the loss. docs/post-training.md has the formulas."""
    beta: Positive = 0.1
    """For DPO, how closely the model is held to the reference. A higher value lets it move less."""
    reference: str | None = None
    """For DPO and GRPO's KL penalty, the frozen model to compare with. The default is the model that the run starts
    from."""
    teacher: str | None = None
    """For distillation, the frozen model to imitate. It may be of any family and size, but needs the same tokenizer."""
    mix: Fraction = 0.0
    """For distillation, the divergence to minimise. 0 is the forward KL, 1 is the reverse KL, and a value between them
    is the generalised Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """For distillation, both models' logits are divided by this. For GRPO, answers are sampled at this temperature."""
    cross_entropy: Fraction = 0.0
    """For distillation, the share of the loss that is the ordinary cross-entropy on the data."""
    on_policy: Fraction = 0.0
    """For distillation, the share of steps that train on the student's own samples instead of the data."""
    sample_tokens: Length = 128
    """For GRPO and on-policy distillation, the most tokens that a sampled answer may have."""
    reward: tuple[str, ...] = ()
    """For GRPO, the scorers whose sum is an answer's reward: exact_match, contains, number, valid_json, json_match, or
    your own as FILE.py:FUNCTION."""
    reward_weights: tuple[float, ...] = ()
    """For GRPO, a weight for each scorer in objective.reward. By default, each has the weight 1."""
    group_size: GroupSize = 8
    """For GRPO, the number of answers to sample for each prompt."""
    normalization: Literal["dapo", "dr_grpo"] = "dapo"
    """For GRPO, how the loss is normalised. dapo divides each advantage by its group's standard deviation, and the loss
    by the number of sampled tokens. dr_grpo does not divide the advantages, and divides the loss by the number of
    answers times sample_tokens."""
    mask_cut: bool = False
    """For GRPO, do not train on an answer that had not ended after sample_tokens. Its reward still counts towards its
    group's mean."""
    kl_weight: NonNegative = 0.0
    """For GRPO, the weight of a KL penalty that keeps the model near the reference. TRL calls it beta."""

    @property
    def reward_names(self) -> list[str]:
        """The names under which the rewards are logged: `is_polite` for `mine.py:is_polite`."""
        return [entry.rpartition(":")[2] for entry in self.reward] if self.kind == "grpo" else []


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """An adapter is a small set of new weights, which is trained while the model from init_from stays frozen."""

    kind: Literal["none", "lora", "prompt"] = "none"
    """lora trains a low-rank update of each matrix, and prompt trains a soft prompt, which is a few vectors in front of
    every input. With none, all of the model's weights are trained."""
    rank: Width = 8
    """For LoRA, the rank of each update."""
    alpha: Positive = 16.0
    """For LoRA, each update is multiplied by alpha / rank."""
    targets: tuple[str, ...] = ()
    """For LoRA, the linear layers to adapt, such as q_proj v_proj. The default, all-linear, is every one inside the
    transformer layers."""
    modules_to_save: tuple[str, ...] = ()
    """For LoRA, modules to train in full as well, such as embed_tokens, lm_head or norm."""
    tokens: tuple[str, ...] | None = None
    """For LoRA, tokens whose embedding and output rows are trained as well. The default is the tokens that the model
    has not learnt yet, such as those from jaxlm vocab --add."""
    length: Length = 16
    """For a soft prompt, the number of vectors."""
    init_text: str | None = None
    """Start the soft prompt from the embeddings of this text, repeated or cut to fit. By default, it starts at
    random."""
    init_embeddings: Literal["first", "mean", "chunks"] = "first"
    """If several models share the soft prompt, how their embeddings of init_text are combined: take the first model's,
    the mean of all, or a chunk of the prompt from each."""
    init_models: tuple[str, ...] = ()
    """The models whose embeddings of init_text are used. The default is those of init_from."""
    init_prompt: str | None = None
    """Start the soft prompt from a saved one: a run, a PEFT folder or a .pt file. It takes the place of init_text."""

    @property
    def prompt_length(self) -> int:
        return self.length if self.kind == "prompt" else 0


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The length of the run, its batches and its precision."""

    steps: Count = 1000
    """The number of optimizer steps in the whole run."""
    epochs: Positive | None = None
    """The length of the run as passes over the data, in place of steps. The data has to be counted first, so this is
    refused for remote data."""
    tokens: Count | None = None
    """The length of the run in tokens, in place of steps. Padding counts too."""
    minutes: Minutes | None = None
    """The length of the run in minutes, in place of steps. jaxlm times a few steps once, and turns this into a number
    of steps."""
    stop_at: Count | None = None
    """Save and stop after this step, without changing the schedule. The same command without it continues the run."""
    batch_size: Rows = 8
    """The number of rows in one step, over all devices. A row of chats may hold several. For DPO it counts
    pairs, for classification texts, and for GRPO prompts. Gradient accumulation is automatic."""
    micro_batch_size: Rows | None = None
    """The number of rows that one device computes at a time. By default, it is the most that fit in memory."""
    seed: Seed = 0
    """The seed of the initial weights, of dropout and of the order of the data."""
    zero_init_outputs: bool = False
    """Initialise the last projection of each attention and MLP block to zero, so that a new layer starts by passing its
    input through."""
    freeze: tuple[str, ...] = ()
    """Weights that are not trained, by name or pattern, such as embed_tokens.* or layers.0.*."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision to compute in. The weights stay in fp32. auto chooses bf16 where that is faster, and fp16 on a GPU
    without bf16."""
    remat: Literal["auto", "none", "full"] = "auto"
    """Activation checkpointing. full recomputes each layer in the backward pass, to save memory. auto does so only if a
    single row would not fit otherwise."""
    layers: Literal["auto", "scan", "unroll"] = "auto"
    """How the layers are compiled. scan compiles one layer and loops over it, so the run starts sooner. unroll gives
    faster steps. auto scans only for a short run."""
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
    """The optimizer."""

    kind: Literal["adamw", "muon"] = "adamw"
    """With muon, Muon updates the matrices inside the layers, and AdamW the other weights."""
    lr: Positive = 3e-4
    """The peak learning rate."""
    beta1: Decay = 0.9
    """AdamW's decay rate for the first moment."""
    beta2: Decay = 0.95
    """AdamW's decay rate for the second moment."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay, as in PyTorch's AdamW."""
    decay_norms_and_biases: bool = False
    """Apply weight decay to norms and biases too."""
    no_decay: tuple[str, ...] = ()
    """Further parameters to exclude from weight decay, by name or pattern, such as embed_tokens.weight."""
    clip_norm: NonNegative = 1.0
    """Gradients are clipped to this global norm. 0 turns clipping off."""
    muon_momentum: Decay = 0.95
    """The decay rate of Muon's Nesterov momentum."""
    muon_lr_ratio: Positive = 1.0
    """Muon's learning rate is lr times this."""
    muon_weight_decay: NonNegative | None = None
    """The weight decay of the matrices that Muon updates. The default is weight_decay."""
    muon_scaling: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """How the size of Muon's update depends on a matrix's shape, like adjust_lr_fn in PyTorch. The default makes it as
    large as AdamW's."""

    @property
    def decay_of_muon(self) -> float:
        return self.weight_decay if self.muon_weight_decay is None else self.muon_weight_decay


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The learning-rate schedule."""

    kind: Literal["cosine", "linear", "constant", "wsd", "one_cycle"] = "cosine"
    """The shape of the schedule after the warm-up. wsd (warm-up, stable, decay) holds the peak rate, and decays only at
    the end. one_cycle is PyTorch's OneCycleLR, which has its own warm-up."""
    warmup: Span = 100
    """The number of steps to reach the peak rate. A value below 1 is a fraction of the run. If a number of steps would
    take more than half of the run, the warm-up is shortened to 10% of the run."""
    final_ratio: Fraction = 0.1
    """For cosine, linear and wsd, the last learning rate, as a fraction of the peak."""
    decay: Span = 0.2
    """For wsd, the number of steps of the final decay. A value below 1 is a fraction of the run."""
    shape: Literal["auto", "cosine", "linear"] = "auto"
    """The curve of wsd's decay, or of one_cycle's phases. auto is linear for wsd, and cosine for one_cycle."""
    pct_start: Split = 0.3
    """For one_cycle, the fraction of the steps in which the rate rises."""
    div_factor: Positive = 25.0
    """For one_cycle, the first rate is the peak divided by this."""
    final_div_factor: Positive = 1e4
    """For one_cycle, the last rate is the first one divided by this."""
    three_phase: bool = False
    """For one_cycle, fall back to the first rate as fast as the rate rose, and only then to the last."""


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """Load balancing in a mixture of experts."""

    bias_rate: NonNegative = 1e-3
    """How far each expert's routing bias moves in a step. It moves down if the expert is overloaded, and otherwise
    up."""
    balance_loss: NonNegative = 0.0
    """The weight of the sequence-wise balance loss, which is averaged over the layers."""
    z_loss: NonNegative = 0.0
    """The weight of the router's z-loss, which is averaged over the layers."""


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The devices and machines to train on. A host is one process of a run that has several."""

    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """The kind of device. auto takes the best that JAX finds."""
    device_count: Count | None = None
    """How many devices to use, over all hosts. The default is all of them."""
    fsdp: Count = 1
    """The number of devices among which the weights and the optimizer's state are sharded. With 1, each device has a
    whole copy, as in DDP."""
    fsdp_gather: Literal["auto", "step", "layer"] = "auto"
    """When FSDP gathers the weights. step gathers all of them once a step, which communicates less. layer gathers one
    layer at a time, which needs less memory. auto chooses layer if that saves at least a third of the memory."""
    coordinator: str | None = None
    """The address of host 0, as HOST:PORT. By default, it comes from Slurm or Open MPI."""
    host_count: Count | None = None
    """The number of processes in the run. By default, it comes from Slurm or Open MPI, and is otherwise 1."""
    host_rank: Natural | None = None
    """The rank of this process, counted from 0."""
    timeout_seconds: Count = 900
    """How long a host waits for the others before it gives up: at the start, and in each step, compilation or save."""


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """The choice of kernels. It changes the speed, and not what the model computes."""

    attention: str = "auto"
    """cudnn, cudnn_mask, triton, splash, blockwise or reference. auto takes the first of these that works on the
    device. For packed rows, it tries triton first."""
    experts: str = "auto"
    """dense, triton, ragged, batched, loop or reference. auto takes the first of these that suits the model and the
    device."""
    loss_chunk: Length | None = None
    """The loss is computed for this many tokens at a time, so that all logits are never in memory together. The default
    is 128 to 512 on a CPU, and 2,048 to 8,192 on other devices, or 512 with remat and a micro-batch of one row."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When checkpoints are saved, and which are kept. The last step of each stage is always saved and kept."""

    every: Natural = 0
    """Save after every so many steps. 0 turns that off."""
    every_epochs: NonNegative = 0.0
    """Save after every so many passes over the data. 0 turns that off."""
    every_minutes: NonNegative = 15.0
    """Save after every so many minutes. 0 turns that off."""
    keep: Count = 2
    """How many of the latest checkpoints to keep."""
    keep_best: Natural = 1
    """How many of the best checkpoints to keep as well. A step is saved whenever its score is among the best."""
    best_metric: str | None = None
    """The logged metric by which checkpoints are ranked. The default is the loss on the first validation set, or for
    GRPO its reward."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether the lowest or the highest value of best_metric is best. auto is max for a scorer, and otherwise min."""
    mirror: str | None = None
    """A URL such as s3://bucket/run, to which checkpoints and logs are copied. If the run is there already, it is
    downloaded and resumed."""


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    """How often metrics are logged, and which."""

    every: Count = 10
    """Log the metrics after every so many steps. The first and the last step are always logged."""
    layer_norms: bool = False
    """Log the norm of each layer's weights and of its gradient."""


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Logging to Weights & Biases, which is turned on by naming a project."""

    project: str | None = None
    """The project to log to."""
    entity: str | None = None
    """The team or user. The default is the owner of the API key."""
    name: str | None = None
    """The run's name in W&B. The default is the name of the run folder."""
    tags: tuple[str, ...] = ()
    """The run's tags in W&B."""
    offline: bool = False
    """Write only into the run folder, for `wandb sync` to upload later."""
    code: bool = False
    """Upload jaxlm's source and the config file as an artifact."""
    checkpoints: Literal["none", "kept", "all"] = "none"
    """Which checkpoints to upload as artifacts: those that are kept when the command ends, or all of them as they are
    saved."""


BUILT_IN_SCORERS = ("exact_match", "contains", "number", "valid_json", "json_match")


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """When to validate, and on how much. The last step is always validated."""

    every: Natural = 500
    """Validate after every so many steps. 0 validates only at the end."""
    tokens: Count | None = 2**16
    """The most tokens to score in each validation set, rounded up to whole rows. With None, batches sets the limit."""
    batches: Natural = 20
    """The most batches to score in each validation set, or 0 for the whole set. It applies only if you change it, or
    set tokens to None."""
    at_start: bool = False
    """Validate before the first step too."""
    score: tuple[str, ...] = ()
    """Also generate answers to the validation prompts, and score them with these: exact_match, contains, number,
    valid_json, json_match, or your own as FILE.py:FUNCTION."""
    answers: Natural = 256
    """The most records of each validation set to generate answers for. 0 means all of them."""
    max_new_tokens: Count | None = None
    """The most tokens in those answers. The default is twice the longest reference answer, and at least 100. For GRPO,
    it is objective.sample_tokens."""

    def max_rows(self, batch_size: int, seq_len: int) -> int:
        """The maximum number of rows to score in each set. 0 means all of them."""
        if self.tokens is None or self.batches != ValidationConfig.batches:
            return self.batches * batch_size
        return math.ceil(self.tokens / seq_len)


@dataclass(frozen=True, kw_only=True)
class SampleConfig:
    """The texts that are generated during training, for you to read."""

    every: Natural = 500
    """Generate after every so many steps, and at the last step. 0 turns samples off."""
    prompts: tuple[str, ...] = ()
    """The texts to continue, which are used in turn. By default, chats, pairs and GRPO take their prompts from the
    validation set, and other runs continue the word "The"."""
    prefix_tokens: Natural = 0
    """In place of the prompts, continue the first so many tokens of a validation row. Each sample takes the next
    row."""
    count: Parts = 1
    """The number of samples each time."""
    max_new_tokens: Length = 64
    """The most tokens in a sample."""
    temperature: NonNegative = 0.8
    """The sampling temperature. 0 always takes the likeliest token."""
    top_k: Natural = 40
    """Sample from only this many of the likeliest tokens. 0 allows all."""
    top_p: Mass = 1.0
    """Sample from only the likeliest tokens that together have this probability."""


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    """Tools for debugging. They apply to one command, and a resume does not inherit them."""

    nans: bool = False
    """Stop at the first step whose loss or gradient is not finite, and name the operation that made the NaN."""
    profile_steps: Natural = 0
    """Write a profiler trace of this many steps to profile/ in the run folder. It begins after two steps of warm-up."""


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
