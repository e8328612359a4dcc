"""The config of a whole run, which is made of sections and optional stages."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxlm.config.model import ModelConfig, extend_context, sets_context
from jaxlm.config.sections import (
    REWARD,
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
"""The settings that can give a run's length. All but the first are turned into `train.steps`."""
_STAGE_SETTINGS = (
    "data.", "train.batch_size", "train.micro_batch_size", "train.freeze", "optimizer.", "schedule.", "router.",
    "checkpoint.every", "log.", "validation.", "sample.",
)  # fmt: skip
"""The prefixes of the settings that a stage may change."""
_MAX_STEP_TOKENS = 2**28


@dataclass(frozen=True)
class Stage:
    """A stage is a part of a run that has its own length and settings."""

    steps: Count | None = None
    """The number of optimizer steps in this stage."""
    epochs: Positive | None = None
    """The length of this stage as passes over its data, in place of steps."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that differ from the rest of the config in this stage, by dotted name."""
    reset_optimizer: bool = False
    """Start this stage with a fresh optimizer state and a new schedule."""

    def __post_init__(self) -> None:
        """Stores the settings in one form, so that a stage equals its copy that was read back from JSON."""
        if not isinstance(self.settings, Mapping):  # `updated` reports the wrong type
            return
        settings = {}
        for name, value in flatten_changes(self.settings).items():
            settings[name] = without_secrets(name, tuple(value) if isinstance(value, list) else value)
        object.__setattr__(self, "settings", settings)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings that say which run this is, and what it starts from."""

    name: str = "run"
    """The run's name. The default is the name of the config file, or of the data file if there is no config."""
    run_dir: str | None = None
    """The folder for the run's checkpoints and logs. The default is runs/NAME. It may also be a mirror's URL or a
    wandb:// artifact, from which the run is downloaded."""
    init_from: tuple[str, ...] = ()
    """The model to fine-tune: a Hub id, a folder, a run or a PyTorch file. The run takes its architecture, tokenizer
    and weights. A soft prompt can be trained for several models at once."""
    from_scratch: bool = False
    """Take the architecture and tokenizer from init_from, but start from random weights."""
    branch_from: str | None = None
    """A run to continue in a new folder. The new run takes over its settings, its step, its optimizer's state and its
    place in the data."""
    from_step: Natural | Literal["best"] | None = None
    """Which checkpoint of init_from or branch_from to use. The default is the latest."""
    recipe: Literal["fast"] | None = None
    """With fast, jaxlm chooses the batch size, optimizer, schedule and initialisation for pre-training, from the
    model's size and the run's length. Flags override its choices."""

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
    """The parts of the run, in order, each with its own length and settings. If there are stages, train.steps is the
    sum of their lengths."""

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        """The stages. A run that lists none has a single stage."""
        return self.stages or (Stage(self.train.steps, self.train.epochs),)

    @property
    def lengths(self) -> list[int]:
        """The steps of each stage. A stage that is given in epochs has 0 until its tokens are counted."""
        return [stage.steps or 0 for stage in self.all_stages]

    @property
    def context(self) -> int:
        """The most tokens that the model can read, besides a soft prompt."""
        return self.model.max_position_embeddings - self.adapter.prompt_length

    @property
    def rows_per_record(self) -> int:
        """The rows of a step for each unit of `train.batch_size`, before any packing."""
        return self.objective.group_size if self.data.samples_answers else self.data.sides

    @property
    def row_length(self) -> int:
        """The tokens in such a row. A sampled answer comes on top of `data.seq_len`."""
        if self.data.samples_answers:
            return min(self.data.seq_len + self.objective.sample_tokens, self.context)
        return self.data.seq_len

    @property
    def step_tokens(self) -> int:
        """The tokens in one step's batch, including padding."""
        return self.train.batch_size * self.rows_per_record * self.row_length

    @property
    def score_names(self) -> list[str]:
        """The names under which the scorers of all stages are logged: `is_polite` for `mine.py:is_polite`."""
        entries = [entry for stage in self.in_each_stage() for entry in stage.validation.score]
        rewards = [REWARD, *self.objective.reward_names] if self.objective.reward_names else []
        return list(dict.fromkeys([*rewards, *(entry.rpartition(":")[2] for entry in entries)]))

    def in_stage(self, index: int) -> "Config":
        """The config that applies during one stage."""
        return self.in_each_stage()[index]

    def in_each_stage(self) -> list["Config"]:
        return list(self._stage_configs) if self.stages else [self]

    @functools.cached_property
    def _stage_configs(self) -> list["Config"]:
        configs = []
        base = dataclasses.replace(self, stages=())
        for number, stage in enumerate(self.stages, start=1):
            settings = stage.settings | {"train.epochs": stage.epochs}
            with _naming_stage(number):
                config = updated(base, settings)
            if any(name.startswith("model.") for name in settings):
                # A longer context or a new RoPE also holds for all later stages.
                model = extend_context(base.model, config.model, config.data.seq_len, stage.settings)
                base = dataclasses.replace(base, model=model)
                config = updated(base, settings)
            configs.append(config)
        return configs

    def length_settings(self, lengths: Sequence[int]) -> dict[str, Any]:
        """The changes for `updated` that give the stages these numbers of steps."""
        stages = []
        for stage, steps in zip(self.stages, lengths, strict=False):
            stages.append(dataclasses.replace(stage, steps=steps or None))
        return {"stages": tuple(stages), "train.steps": max(sum(lengths), 1)}

    def describe_start(self) -> str:
        """Names where the first weights come from, for messages."""
        if self.branch_from:
            return self.branch_from
        if not self.init_from:
            return "fresh weights"
        models = " ".join(self.init_from)
        return f"{models}, without its weights" if self.from_scratch else models

    def check(self) -> None:
        """Refuses settings that contradict each other. The objective checks its own."""
        self.model.check()
        self._check_start()
        if self.checkpoint.mirror and "://" not in self.checkpoint.mirror:
            raise UserError(f"checkpoint.mirror {self.checkpoint.mirror} is not a URL. Start it with s3:// or file://.")
        values = flatten(self)
        lengths = [name for name in LENGTHS[1:] if values[name]]
        if len(lengths) > 1:
            raise UserError(f"{lengths[0]} and {lengths[1]} both set the length of the run. Give one of them.")
        if self.stages:
            self._check_stages()
        else:
            self._check_one_stage()

    def _check_start(self) -> None:
        adapter = self.adapter
        if self.from_scratch and not self.init_from:
            raise UserError("--from-scratch needs --init-from, to name the model whose architecture it takes.")
        if len(self.init_from) > 1 and adapter.kind != "prompt":
            raise UserError(
                f"--init-from names {len(self.init_from)} models, but only a soft prompt can be trained on several."
            )
        if adapter.kind != "none" and (self.from_scratch or not self.init_from):
            raise UserError("An adapter needs trained weights to adapt. Give --init-from, without --from-scratch.")
        if adapter.kind == "prompt" and (adapter.tokens or adapter.modules_to_save):
            raise UserError(
                "adapter.tokens and adapter.modules_to_save are for LoRA. A soft prompt trains only itself."
            )
        if self.from_step is not None and not (self.init_from or self.branch_from):
            raise UserError("--step needs --branch-from or --init-from. To go back in a run, branch from it.")

    def _check_stages(self) -> None:
        if self.train.epochs:
            raise UserError("This config has stages, so --train.epochs does not apply. Give a stage its own epochs.")
        for number, stage in enumerate(self.stages, start=1):
            with _naming_stage(number):
                self._check_stage_settings(stage)
        for number, config in enumerate(self.in_each_stage(), start=1):
            with _naming_stage(number):
                config.model.check()
                config._check_one_stage()

    def _check_stage_settings(self, stage: Stage) -> None:
        if not stage.steps and not stage.epochs:
            raise UserError("It has no length. Give it steps or epochs.")
        for name in stage.settings:
            if sets_context(name, self.model) and len(self.init_from) <= 1:
                continue
            if not name.startswith(_STAGE_SETTINGS) or name in ("data.tokenizer", "data.chat_template"):
                allowed = ", ".join(prefix.replace("every", "every*").rstrip(".") for prefix in _STAGE_SETTINGS)
                raise UserError(
                    f"A stage cannot change {name}. It can change these, except for the tokenizer and chat template: "
                    f"{allowed}. If the run has one model and that uses RoPE, it can also change the context and RoPE."
                )

    def _check_one_stage(self) -> None:
        data = self.data
        if not data.train:
            raise UserError("There is no training data. Give --data.train a file, a folder, hf:NAME or builtin.")
        context = self.context
        if data.seq_len > context:
            after_prompt = ", after the soft prompt" if self.adapter.prompt_length else ""
            raise UserError(
                f"data.seq_len {data.seq_len} is beyond the model's context of {context}{after_prompt}. "
                "Lower it, or raise --model.max-position-embeddings."
            )
        if self.train.batch_size * data.seq_len > _MAX_STEP_TOKENS:
            raise UserError(
                f"train.batch_size {self.train.batch_size:,} times data.seq_len {data.seq_len:,} is beyond the "
                f"limit of {_MAX_STEP_TOKENS:,} tokens in a step. The batch size counts rows, not tokens."
            )
        if data.samples_answers and self.step_tokens > _MAX_STEP_TOKENS:
            raise UserError(
                f"{self.train.batch_size:,} prompts with {self.rows_per_record:,} answers each, in rows of "
                f"{self.row_length:,} tokens, are beyond the limit of {_MAX_STEP_TOKENS:,} tokens in a step. "
                "Lower train.batch_size, objective.group_size or objective.sample_tokens."
            )
        if data.mask_documents and self.adapter.kind == "prompt":
            raise UserError("With data.mask_documents, only a row's first document would see the prompt. Turn it off.")
        if self.schedule.kind == "one_cycle" and self.schedule.three_phase and self.schedule.pct_start >= 0.5:
            raise UserError(f"schedule.pct_start {self.schedule.pct_start} leaves no third phase. Keep it below 0.5.")


DEFAULT_CONFIG = Config()


@contextlib.contextmanager
def _naming_stage(number: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Stage {number}: {error}") from None
