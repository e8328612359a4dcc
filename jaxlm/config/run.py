"""A whole run: its sections and its stages."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxlm.config.model import ModelConfig, extend_context, sets_context
from jaxlm.config.sections import (
    AdapterConfig,
    CheckpointConfig,
    DataConfig,
    DebugConfig,
    KernelConfig,
    LogConfig,
    ObjectiveConfig,
    OptimizerConfig,
    ParallelConfig,
    RouterConfig,
    SampleConfig,
    ScheduleConfig,
    TrainConfig,
    ValidationConfig,
    WandbConfig,
)
from jaxlm.config.values import Count, Natural, Positive, flatten, flatten_changes, updated, without_secrets
from jaxlm.errors import UserError

LENGTHS = ("train.steps", "train.epochs", "train.tokens", "train.minutes")
_BY_STAGE = (
    "data.", "train.batch_size", "train.micro_batch_size", "train.freeze", "optimizer.", "schedule.", "router.",
    "checkpoint.every", "log.", "validation.", "sample.",
)  # fmt: skip
_TASKS = {"dpo": ("preference",), "distill": ("text", "chat", "tokenized")}
_MOST_TOKENS_IN_A_STEP = 2**28


@dataclass(frozen=True)
class Stage:
    """A part of a run, with a length and settings of its own."""

    steps: Count | None = None
    """Optimizer steps in this stage."""
    epochs: Positive | None = None
    """Passes over this stage's data, in place of steps."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What differs from the rest of the config, by dotted name."""
    reset_optimizer: bool = False
    """Start with zero moments and a schedule of its own."""

    def __post_init__(self) -> None:
        if isinstance(self.settings, Mapping):  # one spelling, so that a stage equals itself after a trip through JSON
            plain = {name: tuple(x) if isinstance(x, list) else x for name, x in flatten_changes(self.settings).items()}
            object.__setattr__(self, "settings", {name: without_secrets(name, x) for name, x in plain.items()})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A whole run."""

    name: str = "run"
    """Names the run. A config file that sets none gives its own name."""
    run_dir: str | None = None
    """The run folder, or a mirror's URL or a wandb:// artifact to restore it from. None: runs/NAME."""
    init_from: tuple[str, ...] = ()
    """A model to take the architecture, the tokenizer and the weights from; or several, to share a soft prompt."""
    from_scratch: bool = False
    """Take all but the weights from that model."""
    branch_from: str | None = None
    """A run to go on from in a new folder, with its settings, step count, optimizer state and place in the data."""
    from_step: Natural | Literal["best"] | None = None
    """The checkpoint that init_from or branch_from means. None: the latest."""
    recipe: Literal["fast"] | None = None
    """Sets the batch, optimizer, schedule and first weights for the model and length. Flags win over it."""

    model: ModelConfig = field(default_factory=ModelConfig)
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    kernels: KernelConfig = field(default_factory=KernelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    debug: DebugConfig = field(default_factory=DebugConfig)
    stages: tuple[Stage, ...] = ()
    """The parts of the run, in order. With these, train.steps is the sum of their lengths."""

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        """A run that lists no stages is one stage."""
        return self.stages or (Stage(self.train.steps, self.train.epochs),)

    @property
    def lengths(self) -> list[int]:
        """The steps of each stage. One that is given in epochs has 0 until its tokens are counted."""
        return [stage.steps or 0 for stage in self.all_stages]

    @property
    def step_tokens(self) -> int:
        """Padding included."""
        return self.train.batch_size * self.data.sides * self.data.seq_len

    def in_stage(self, index: int) -> "Config":
        """The settings that hold during one stage. What a stage changes in the model stays changed."""
        stage, model = self.all_stages[index], self.model
        for one in self.all_stages[: index + 1]:
            if any(name.startswith("model.") for name in one.settings):
                then = updated(dataclasses.replace(self, model=model, stages=()), one.settings)
                model = extend_context(model, then.model, then.data.seq_len, one.settings)
        settings = stage.settings | {"train.epochs": stage.epochs, "stages": ()}
        return updated(dataclasses.replace(self, model=model), settings)

    def in_each_stage(self) -> list["Config"]:
        return [self.in_stage(index) for index in range(len(self.all_stages))]

    def with_lengths(self, lengths: Sequence[int]) -> "Config":
        stages = [dataclasses.replace(stage, steps=n or None) for stage, n in zip(self.stages, lengths, strict=False)]
        return updated(self, {"stages": stages, "train.steps": max(sum(lengths), 1)})

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        self.model.check()
        if self.from_scratch and not self.init_from:
            raise UserError("--from-scratch needs --init-from, to name the model whose architecture it takes.")
        if len(self.init_from) > 1 and self.adapter.kind != "prompt":
            raise UserError(f"--init-from names {len(self.init_from)} models, but only a soft prompt serves several.")
        if self.adapter.kind != "none" and (self.from_scratch or not self.init_from):
            raise UserError("An adapter needs trained weights to adapt. Give --init-from, without --from-scratch.")
        if self.adapter.kind == "prompt" and (self.adapter.tokens or self.adapter.modules_to_save):
            raise UserError(
                "adapter.tokens and adapter.modules_to_save are for LoRA. A soft prompt trains only itself."
            )
        if self.from_step is not None and not (self.init_from or self.branch_from):
            raise UserError("--step needs --branch-from or --init-from. To go back in a run, branch from it.")
        if self.checkpoint.mirror and "://" not in self.checkpoint.mirror:
            raise UserError(f"checkpoint.mirror {self.checkpoint.mirror} is not a URL. Start it with s3:// or file://.")
        self._check_objective()
        if len(lengths := [name for name in LENGTHS[1:] if flatten(self)[name]]) > 1:
            raise UserError(f"{lengths[0]} and {lengths[1]} both set the length of the run. Give one of them.")
        if not self.stages:
            self._check_one_stage()
        elif self.train.epochs:
            raise UserError("This config has stages, so --train.epochs does not apply. Give a stage its own epochs.")
        for index, stage in enumerate(self.stages):
            try:
                self._check_stage(stage)
                self.in_stage(index).model.check()
                self.in_stage(index)._check_one_stage()
            except UserError as error:
                raise UserError(f"Stage {index + 1}: {error}") from None

    def _check_objective(self) -> None:
        objective = self.objective
        if objective.kind != "cross_entropy" and len(self.init_from) > 1:
            raise UserError(f"--objective.kind {objective.kind} trains one model, and --init-from names several.")
        if objective.kind == "distill" and not objective.teacher:
            raise UserError("--objective.kind distill needs a model to learn from. Name it with --objective.teacher.")
        is_trained = self.branch_from or (self.init_from and not self.from_scratch)
        if objective.kind == "dpo" and not (is_trained or objective.reference):
            raise UserError("--objective.kind dpo tunes a trained model. Give --init-from, without --from-scratch.")

    def _check_stage(self, stage: Stage) -> None:
        if not stage.steps and not stage.epochs:
            raise UserError("It has no length. Give it steps or epochs.")
        for name in stage.settings:
            if sets_context(name, self.model) and len(self.init_from) <= 1:
                continue
            if not name.startswith(_BY_STAGE) or name in ("data.tokenizer", "data.chat_template"):
                allowed = ", ".join(prefix.replace("every", "every*").rstrip(".") for prefix in _BY_STAGE)
                raise UserError(
                    f"{name} cannot be among its settings. These can, but for the tokenizer: {allowed}; and the "
                    "context and RoPE of a single model that has RoPE."
                )

    def _check_one_stage(self) -> None:
        kind, tasks = self.objective.kind, _TASKS.get(self.objective.kind)
        if tasks and self.data.task not in tasks:
            raise UserError(f"--objective.kind {kind} needs --data.task {' or '.join(tasks)}, not {self.data.task}.")
        if not self.data.train:
            raise UserError("There is no training data. Give --data.train a file, a folder, hf:NAME or builtin.")
        context = self.model.max_position_embeddings - self.adapter.prompt_length
        if self.data.seq_len > context:
            raise UserError(
                f"data.seq_len {self.data.seq_len} is beyond the model's context of {context}"
                f"{', after the prompt' if self.adapter.prompt_length else ''}. "
                "Lower it, or raise --model.max-position-embeddings."
            )
        if self.train.batch_size * self.data.seq_len > _MOST_TOKENS_IN_A_STEP:
            raise UserError(
                f"train.batch_size {self.train.batch_size:,} times data.seq_len {self.data.seq_len:,} is beyond the "
                f"limit of {_MOST_TOKENS_IN_A_STEP:,} tokens in a step. The batch size counts rows."
            )
        if self.data.mask_documents and self.adapter.kind == "prompt":
            raise UserError("With data.mask_documents, only a row's first document would see the prompt. Turn it off.")
        if self.sample.every and not (self.sample.prompts or self.sample.prefix_tokens):
            raise UserError("sample.prompts is empty. Give some, or set --sample.every 0 for no samples.")
        if self.schedule.kind == "one_cycle" and self.schedule.three_phase and self.schedule.pct_start >= 0.5:
            raise UserError(f"schedule.pct_start {self.schedule.pct_start} leaves no third phase. Keep it below 0.5.")
