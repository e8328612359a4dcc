"""A life is a sequence of commands on one run: resumes, changed settings, branches, mirrors, damage and so on.

After each, the run must equal an unbroken run with the same steps, and must still have every checkpoint that it should
keep. One fixed life has every kind of command. `JAXLM_LIVES=100 pytest tests/runs/test_lives.py` adds 100 random ones.
"""

import copy
import dataclasses
import functools
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import jaxlm
from jaxlm import UserError
from jaxlm.config import updated
from jaxlm.runs.folder import RunFolder
from tests import helpers

LIVES = int(os.environ.get("JAXLM_LIVES", "0"))
MIXTURES = {"even": ("a.jsonl@1", "b.jsonl@1"), "skewed": ("a.jsonl@3", "b.jsonl@1"), "alone": ("b.jsonl",)}

stages = st.tuples(st.integers(1, 3), st.sampled_from(list(MIXTURES)))
few = st.integers(1, 3)


@dataclasses.dataclass
class Plan:
    stages: list
    """Each with its steps and its mixture, as they were given."""
    total: int
    rate: float = 0.01
    dev: str = "like"

    @property
    def lengths(self):
        ends = [*itertools.accumulate(steps for steps, _ in self.stages)]
        ends = [end for end in ends[:-1] if end < self.total] + [self.total]
        return [end - start for start, end in itertools.pairwise([0, *ends])]

    @property
    def by_step(self):
        named = zip(self.lengths, self.stages, strict=False)
        return [(self.rate, mixture) for steps, (_, mixture) in named for _ in range(steps)]

    def resize(self, total):
        self.total = total
        if len(self.lengths) == len(self.stages):
            self.stages[-1] = (self.lengths[-1], self.stages[-1][1])


class World:
    """The data and the config that all lives share."""

    def __init__(self, config, root):
        self.root = root
        for seed, name in enumerate(("a", "b", "like")):
            helpers.write_jsonl(root / f"{name}.jsonl", helpers.sentences(60 if seed < 2 else 4, seed))
        helpers.write_jsonl(root / "unlike.jsonl", ["QWXZ KJHG 7788 " * 9])
        settings = {"schedule": {"kind": "constant", "warmup": 0}, "validation.every": 2, "checkpoint.keep": 1}
        settings |= {
            "model.num_hidden_layers": 1,
            "data.cache_dir": root / "cache",
            "data.validation": self.dev("like"),
        }
        self.config = updated(config, settings)
        self.train_unbroken = functools.cache(self._train_unbroken)

    def dev(self, name):
        return str(self.root / f"{name}.jsonl")

    def stage(self, steps, mixture, **settings):
        return {"steps": steps, "settings": {"data.train": [f"{self.root}/{x}" for x in MIXTURES[mixture]]} | settings}

    def _train_unbroken(self, history):
        runs = ((len(list(steps)), *key) for key, steps in itertools.groupby(history))
        staged = [self.stage(steps, mixture, **{"optimizer.lr": rate}) for steps, rate, mixture in runs]
        with tempfile.TemporaryDirectory() as folder:
            settings = {"stages": staged, "run_dir": f"{folder}/run", "data.cache_dir": self.root / "sound"}
            run = jaxlm.train(self.config, settings | {"validation.every": 0})
            return helpers.stored_weights(run), helpers.logged(run, "train/loss")


class Life(RuleBasedStateMachine):
    def __init__(self, world, compares_every_command=True):
        super().__init__()
        self.world = world
        self.compares_every_command = compares_every_command
        self.home = Path(tempfile.mkdtemp(dir=world.root))
        self.names = (self.home / f"place-{number}" for number in itertools.count())
        self.folder = next(self.names)
        self.mirror = None
        self.history = []  # the learning rate and the mixture of each step so far
        self.plans = {}  # by step, the plan under which it was taken
        self.losses = {}  # by step, the validation loss and the name of its set
        self.ends = set()  # the steps that ended a stage

    def teardown(self):
        os.chdir(self.world.root)
        shutil.rmtree(self.home)

    @property
    def step(self):
        return len(self.history)

    def steps_in(self, folder):
        return set(RunFolder(folder).steps()) if folder else set()

    def train(self, steps, settings=(), config=None, **options):
        """Trains for some steps, and checks the result. The caller has already applied the settings to `self.plan`."""
        plan = self.plan
        first = self.step
        longer = {}
        if plan.total <= first:
            plan.resize(first + steps)
            longer = {"train.steps": plan.total}
        last = min(first + steps, plan.total)
        jaxlm.train(config, {"run_dir": self.folder, "train.stop_at": last} | dict(settings) | longer, **options)

        self.history += plan.by_step[first:last]
        self.plans |= {step: copy.deepcopy(plan) for step in range(first + 1, last + 1)}
        self.ends |= {end for end in itertools.accumulate(plan.lengths) if first < end <= last}
        logged = helpers.logged(self.folder, f"val/{plan.dev}/loss")
        self.losses |= {step: (loss, plan.dev) for step, loss in logged.items() if step > first}
        self.check_kept_steps()
        if self.compares_every_command:
            self.compare_with_unbroken_run()

    def compare_with_unbroken_run(self):
        weights, losses = self.world.train_unbroken(tuple(self.history))
        assert helpers.logged(self.folder, "train/loss") == losses
        helpers.assert_same_bits(helpers.stored_weights(self.folder, self.step), weights)

    def check_kept_steps(self):
        ranked = sorted(self.losses, key=lambda step: (self.losses[step][0], step), reverse=True)
        best = {self.losses[step][1]: step for step in ranked}
        assert {self.step, *self.ends, *best.values()} <= self.steps_in(self.mirror or self.folder)
        if self.mirror:
            assert self.steps_in(self.folder) <= self.steps_in(self.mirror)
            mirrored = helpers.stored_weights(self.mirror, self.step)
            helpers.assert_same_bits(mirrored, helpers.stored_weights(self.folder, self.step))

    def refuse(self, cause, settings, config=None):
        before = helpers.snapshot(self.home)
        with pytest.raises(UserError, match=cause):
            jaxlm.train(config, {"run_dir": self.folder, "train.steps": max(self.plan.total, self.step + 1)} | settings)
        assert helpers.snapshot(self.home) == before

    def stage_settings(self):
        return {"stages": [self.world.stage(*stage) for stage in self.plan.stages]}

    @initialize(planned=st.lists(stages, min_size=1, max_size=3), cut=st.none() | few, steps=few)
    def start(self, planned, cut, steps):
        self.plan = Plan(planned, sum(steps for steps, _ in planned))
        config = updated(self.world.config, self.stage_settings())
        if cut:
            self.plan.resize(cut)
        self.train(steps, {"train.steps": cut} if cut else {}, config)

    @rule(steps=few)
    def resume(self, steps):
        self.train(steps)

    @rule(ahead=st.integers(1, 6), steps=few)
    def extend_or_cut(self, ahead, steps):
        self.plan.resize(self.step + ahead)
        self.train(steps, {"train.steps": self.plan.total})

    @rule(steps=few)
    def change_the_rate(self, steps):
        settings = {"optimizer.lr": self.plan.rate / 2}
        self.refuse("--allow-changes", settings)
        self.plan.rate /= 2
        self.train(steps, settings, allow_changes=True)

    @rule(later=st.lists(stages, min_size=1, max_size=2), steps=few)
    def change_the_stages_to_come(self, later, steps):
        plan = self.plan
        begun = sum(start < self.step for start in itertools.accumulate([0, *plan.lengths[:-1]]))
        plan.stages = [(steps, stage[1]) for steps, stage in zip(plan.lengths[:begun], plan.stages, strict=False)]
        plan.stages += later
        plan.total = sum(steps for steps, _ in plan.stages)
        self.train(steps, self.stage_settings())

    @rule(steps=few)
    def change_the_validation(self, steps):
        self.refuse("val/like/los", {"checkpoint.best_metric": "val/like/los"})
        self.plan.dev = "unlike" if self.plan.dev == "like" else "like"
        self.train(steps, {"data.validation": self.world.dev(self.plan.dev)})

    @rule(steps=few)
    def die_after_a_wrong_command(self, steps):
        wrong = {"optimizer.lr": 5, "train.steps": self.step + 50, "validation.every": 0}
        helpers.train_and_die(None, {"run_dir": self.folder} | wrong, self.step + 1, allow_changes=True)
        self.train(steps)

    @rule(checkpoints_back=st.integers(0, 9), steps=few)
    def branch(self, checkpoints_back, steps):
        origin = self.mirror or self.folder
        candidates = sorted(self.steps_in(origin) & self.plans.keys(), reverse=True)
        step = candidates[checkpoints_back % len(candidates)]
        before = helpers.snapshot(origin)
        ref = f"file://{origin}" if self.mirror else origin
        self.folder = next(self.names)
        self.mirror = None
        self.history = self.history[:step]
        self.plan = self.plans[step]
        self.plans = {step: copy.deepcopy(self.plan)}
        self.ends &= {step}
        self.losses = {step: self.losses[step]} if step in self.losses else {}
        self.train(steps, {"branch_from": ref, "from_step": step})
        assert helpers.snapshot(origin) == before

    @rule()
    def move(self):
        self.folder = self.folder.rename(next(self.names))
        os.chdir(tempfile.mkdtemp(dir=self.home))
        self.train(1)

    @precondition(lambda self: not self.mirror)
    @rule(steps=few)
    def add_a_mirror(self, steps):
        self.mirror = next(self.names)
        self.train(steps, {"checkpoint.mirror": f"file://{self.mirror}"})

    @precondition(lambda self: self.mirror)
    @rule(steps=few, with_the_newest=st.booleans())
    def restore_on_a_new_machine(self, steps, with_the_newest):
        old = self.folder
        self.folder = next(self.names)
        if with_the_newest:
            shutil.copytree(old, self.folder)
            for step in self.steps_in(old) - {self.step}:
                shutil.rmtree(RunFolder(self.folder).checkpoint(step))
        self.train(steps, {"checkpoint.mirror": f"file://{self.mirror}"})

    @precondition(lambda self: self.mirror)
    @rule()
    def start_another_run_on_the_mirror(self):
        settings = {"run_dir": next(self.names), "checkpoint.mirror": f"file://{self.mirror}", "train.seed": 1}
        self.refuse("another run", settings, updated(self.world.config, self.stage_settings()))

    @precondition(lambda self: self.mirror or len(self.steps_in(self.folder)) > 1)
    @rule(steps=few)
    def damage_the_newest_checkpoint(self, steps):
        helpers.flip_a_bit(RunFolder(self.folder).checkpoint(self.step))
        if not self.mirror:
            whole = self.steps_in(self.folder) - {self.step}
            self.history = self.history[: max(whole)]
            self.ends &= whole
            self.losses = {step: loss for step, loss in self.losses.items() if step in whole}
        self.train(steps, allow_changes=not self.mirror)

    @rule(steps=few, deleted=st.booleans())
    def damage_the_cache(self, steps, deleted):
        for chunk in list((self.world.root / "cache").rglob("*.npy")):
            if deleted:
                chunk.unlink()
            else:
                content = chunk.read_bytes()
                chunk.write_bytes(content[:140].ljust(len(content), b"\0"))
        self.train(steps)


@pytest.fixture
def world(base_config, hf_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return World(updated(base_config, {"data.tokenizer": hf_folder}), tmp_path)


@pytest.mark.slow
def test_a_life_with_every_command_equals_an_unbroken_run_and_loses_no_kept_step(world):
    life = Life(world, compares_every_command=False)  # the last weights depend on every step before them
    life.start([(3, "even"), (2, "alone"), (3, "skewed")], cut=2, steps=1)
    life.extend_or_cut(ahead=6, steps=3)
    life.change_the_rate(steps=2)
    life.damage_the_newest_checkpoint(steps=2)
    life.die_after_a_wrong_command(steps=1)
    life.add_a_mirror(steps=1)
    life.change_the_stages_to_come([(2, "even"), (3, "alone")], steps=2)
    life.start_another_run_on_the_mirror()
    life.change_the_validation(steps=2)
    life.restore_on_a_new_machine(steps=1, with_the_newest=False)
    life.damage_the_newest_checkpoint(steps=1)
    life.restore_on_a_new_machine(steps=1, with_the_newest=True)
    life.branch(checkpoints_back=1, steps=1)
    life.damage_the_cache(steps=1, deleted=False)
    life.move()
    life.compare_with_unbroken_run()


@pytest.mark.slow
@pytest.mark.skipif(not LIVES, reason="JAXLM_LIVES is not set")
def test_every_random_life_equals_an_unbroken_run_and_loses_no_kept_step(world):
    settings = hypothesis.settings(
        max_examples=LIVES,
        stateful_step_count=12,
        derandomize=False,
        phases=[hypothesis.Phase.generate],  # shrinking would take hours
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(lambda: Life(world), settings=settings)
