"""GRPO, through `jaxlm.train`. tests/parallel runs it on two hosts, and tests/data checks its packing."""

import asyncio
import datetime
import functools
import math
import statistics
import sys
from pathlib import Path

import datasets
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
import trl

import jaxlm
from jaxlm import UserError
from jaxlm.config import AdapterConfig, ObjectiveConfig, updated
from jaxlm.data.packing import GroupPacker
from jaxlm.launch.dry_run import dry_run
from jaxlm.models.adapters import merge_lora
from jaxlm.models.building import build_model
from jaxlm.models.execution import Execution
from jaxlm.models.weights import weights_of, with_weights
from jaxlm.objectives import builtin_objective
from jaxlm.reporting import plot
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import logged, read_jsonl
from tests.objectives import with_trl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

END_IDS = list(range(40))
GROUP = 4
LIMIT = 8


@pytest.fixture(scope="module")
def terse(tokenizer, tmp_path_factory):
    """A chat model with so many end tokens that its answers differ in length, and only some are cut."""
    folder = tmp_path_factory.mktemp("terse")
    helpers.chat_tokenizer(tokenizer, folder)
    helpers.torch_llama(vocab_size=322, num_hidden_layers=1, eos_token_id=END_IDS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def prompts_file(tmp_path_factory):
    texts = helpers.sentences(60)
    records = [{"prompt": f"{number} {text[: number % 11]}", "number": number} for number, text in enumerate(texts)]
    return helpers.write_records(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", records)


def even_ids(completion_ids, **_):
    return [statistics.mean(token % 2 == 0 for token in ids) for ids in completion_ids]


def settings_for(model, file, folder, changes=()):
    """The flags of a short run without a config."""
    objective = {"kind": "grpo", "reward": [even_ids], "group_size": GROUP, "sample_tokens": LIMIT}
    settings = {f"objective.{name}": value for name, value in objective.items()}
    settings |= {"init_from": str(model), "data.train": str(file), "run_dir": folder, "parallel.device_count": 1}
    if "train.epochs" not in changes:
        settings["train.steps"] = 2
    return settings | {"train.batch_size": 4, "sample.every": 0, **dict(changes)}


@pytest.fixture
def train(terse, prompts_file, tmp_path):
    def train(changes=(), **options):
        return jaxlm.train(None, settings_for(terse, prompts_file, tmp_path / "run", changes), **options)

    return train


def first_reward(completion_ids, number, **_):
    """Every third record gets equal rewards, and some answers are not judged."""
    return [
        None if ids[0] % 7 == 0 else float(sum(ids) % 5 if n % 3 else 1)
        for ids, n in zip(completion_ids, number, strict=True)
    ]


def second_reward(completion_ids, number, **_):
    return [None if ids[0] % 7 < 2 or n % 3 == 0 else len(ids) for ids, n in zip(completion_ids, number, strict=True)]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        pytest.param({}, {}, id="defaults"),
        pytest.param(
            {"objective.normalization": "dr_grpo", "objective.mask_cut": True, "data.pack": False},
            {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
            id="dr_grpo",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"objective.kl_weight": 0.3, "objective.temperature": 0.7, "objective.mask_cut": True},
            {"beta": 0.3, "temperature": 0.7, "mask_truncated_completions": True},
            id="kl",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_sharded_steps_loss_and_gradient_are_trls_on_the_same_samples(train, terse, other, tmp_path, ours, theirs):
    calls = []

    @functools.wraps(first_reward)
    def recording(**arguments):
        calls.append(arguments)
        return first_reward(**arguments)

    settings = {"objective.reward": [recording, second_reward], "objective.reward_weights": [2, -0.5]}
    settings |= {"train.steps": 1, "train.batch_size": 6, "optimizer.clip_norm": 0, "optimizer.beta1": 0}
    settings |= {"parallel.device_count": 2, "parallel.fsdp": 2, "validation.at_start": False}
    if "objective.kl_weight" in ours:
        settings["objective.reference"] = str(other)
    run = train(settings | ours)
    step = calls[0]
    answers = step["completion_ids"]
    assert len({len(ids) for ids in answers}) > 3
    for name in ("cut_answers", "equal_groups"):
        assert 0 < logged(run, f"train/{name}")[1] < 1

    tokenizer = transformers.AutoTokenizer.from_pretrained(terse)
    chats = [[{"role": "user", "content": prompt}] for prompt in step["prompts"]]
    prompt_ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    fixed = {"prompt_ids": prompt_ids, "completion_ids": answers, "logprobs": [[0.0] * len(ids) for ids in answers]}
    options = {"num_generations": GROUP, "per_device_train_batch_size": len(answers), "max_completion_length": LIMIT}
    trainer = trl.GRPOTrainer(
        str(terse),
        [first_reward, second_reward],
        trl.GRPOConfig(reward_weights=[2, -0.5], **options, **theirs, **with_trl.arguments(tmp_path)),
        datasets.Dataset.from_dict({"prompt": ["a"] * 6}),
        processing_class=tokenizer,
        rollout_func=lambda *_: fixed,
    )
    trainer.eos_token_ids = [*END_IDS, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    trainer.current_gradient_accumulation_steps = 1
    if "beta" in theirs:
        trainer.ref_model = helpers.load_in_transformers(other)
        trl.trainer.utils.add_fused_lm_head(trainer.ref_model, temperature=theirs["temperature"])
    trainer.model.train()
    records = [{"prompt": prompt, "number": n} for prompt, n in zip(step["prompts"], step["number"], strict=True)]
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(records))
    with_trl.assert_same_step(run, loss, trainer.model)

    names = {"reward": "reward", "reward/second_reward": "rewards/second_reward/mean"}
    names |= {"answer_tokens": "completions/mean_length", "cut_answers": "completions/clipped_ratio"}
    if not theirs:  # TRL leaves masked answers out of the entropy
        names["entropy"] = "entropy"
    if "beta" in theirs:
        names["kl"] = "kl"
    for our_name, their_name in names.items():
        assert logged(run, f"train/{our_name}")[1] == pytest.approx(trainer._metrics["train"][their_name][0], rel=1e-4)


@pytest.fixture(scope="module")
def learnt(terse, prompts_file, tmp_path_factory):
    """A LoRA run over two devices, and its settings."""
    changes = {"adapter.kind": "lora", "train.steps": 30, "optimizer.lr": 2e-2, "objective.kl_weight": 0.001}
    changes |= {"parallel.device_count": 2, "validation.every": 10, "checkpoint.every": 28, "sample.every": 100}
    settings = settings_for(terse, prompts_file, tmp_path_factory.mktemp("learnt") / "run", changes)
    return jaxlm.train(None, settings), settings


@pytest.mark.slow
def test_a_run_raises_its_reward_and_resumes_to_the_same_bits(learnt, tmp_path):
    run, settings = learnt
    rewards = list(logged(run, "train/reward").values())
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2

    helpers.copy_at_step(run, 28, tmp_path / "resumed")
    resumed = jaxlm.train(None, settings | {"run_dir": tmp_path / "resumed"})
    helpers.assert_same_bits(helpers.stored_weights(resumed), helpers.stored_weights(run))
    assert (resumed / "rollouts.jsonl").read_bytes() == (run / "rollouts.jsonl").read_bytes()
    for name in ("train/reward", "train/kl", "val/holdout/reward"):
        assert logged(resumed, name) == logged(run, name)


@pytest.mark.slow
def test_the_reports_lead_with_the_reward_and_the_best_step_has_the_highest(learnt):
    run, _ = learnt
    held_out = {step: reward for step, reward in logged(run, "val/holdout/reward").items() if step}
    best = max(held_out, key=held_out.get)
    summary = (run / "summary.txt").read_text()
    assert summary.splitlines()[1].split()[0] == "reward"
    assert f"step {best}, with val/holdout/reward" in summary
    assert "step 30/30  reward " in (run / "train.log").read_text()
    assert plot.draw([run]).axes[0].get_title("left") == "Reward"
    assert jaxlm.compare(run)[0]["train/reward"] == logged(run, "train/reward")[30]

    answers = [line for line in read_jsonl(run / "rollouts.jsonl") if line["step"] == 30]
    assert len(answers) == 4 * GROUP
    assert np.mean([line["scores"]["even_ids"] for line in answers]) == pytest.approx(logged(run, "train/reward")[30])


@pytest.mark.slow
def test_an_export_and_evaluate_give_the_held_out_reward_of_the_run(learnt, tmp_path):
    run, _ = learnt
    exported = jaxlm.export(run, tmp_path / "exported", dtype="float32")
    results = jaxlm.evaluate([run, exported], score=[even_ids])
    for result in results.values():
        assert result["data"]["holdout"]["even_ids"] == pytest.approx(logged(run, "val/holdout/reward")[30])
    ids = helpers.random_ids(1, 9)
    helpers.assert_close(helpers.torch_logits(helpers.load_in_transformers(exported), ids), jaxlm.load(run)[0](ids))
    with pytest.raises(UserError, match="--score"):
        jaxlm.evaluate(run)


def test_groups_with_equal_rewards_are_not_computed_and_change_no_weight(train, terse, monkeypatch):
    packed_tokens = []

    def pack(self, batch, real=GroupPacker.pack):
        packed = real(self, batch)
        packed_tokens.append(np.count_nonzero(packed.segment_ids))
        return packed

    monkeypatch.setattr(GroupPacker, "pack", pack)
    run = train({"objective.reward": [lambda completions: [0.1] * len(completions)], "optimizer.weight_decay": 0})
    assert set(packed_tokens) == {0}
    assert logged(run, "train/equal_groups") == {1: 1, 2: 1}
    helpers.assert_same_bits(helpers.stored_weights(run), helpers.stored_weights(terse))


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: [math.nan], "nan"), (list, "one number"), (sys.exit, "SystemExit")],
)
def test_a_faulty_reward_ends_the_run_after_a_save_with_its_name_and_the_record(train, tmp_path, result, message):
    faulty = []

    def judge(number, trainer_state):
        if trainer_state.global_step == 1 and not faulty:
            faulty.append(number[-1])
        return [score for n in number for score in (result() if n in faulty else [1])]

    with pytest.raises(UserError, match=f"(?s)judge.*{message}") as raised:
        train({"objective.reward": [judge], "validation.at_start": False})
    assert f"prompts.jsonl, line {faulty[0] + 1} ('{faulty[0]} " in str(raised.value)
    assert RunFolder(tmp_path / "run").steps() == [1]


def test_a_rewards_file_is_not_run_on_a_run_folders_word(train, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def reward(completions, **_):\n    return [len(text) for text in completions]\n")
    run = train({"objective.reward": [f"{file}:reward"], "train.stop_at": 1})
    file.write_text("raise SystemExit('the file was run')")
    with pytest.raises(UserError, match=r"add --objective\.reward .*mine\.py:reward"):
        jaxlm.train(None, {"run_dir": run})


FILES = {
    "lines.txt": "\ufeff" + "".join(f"fox {n}\r\n\r\n" for n in range(24)),
    "table.csv": "question;answer\n" + "".join(f"fox {n};{n}\n" for n in range(24)),
    "chats.jsonl": "".join(
        f'{{"messages": [{{"role": "user", "content": "fox {n}"}}, {{"role": "assistant", "content": "{n}"}}]}}\n'
        for n in range(24)
    ),
    "booleans.jsonl": "".join(f'{{"question": "fox {n}", "answer": true}}\n' for n in range(24)),
    "lists.jsonl": "".join(f'{{"prompt": "fox {n}", "answer": [{n}, null]}}\n' for n in range(24)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_reward_gets_each_prompt_with_its_own_reference_and_columns(train, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    seen = []

    def watch(prompts, completions, references, **columns):
        seen.extend(zip(prompts, completions, references, columns.get("answer", references), strict=True))
        return [0] * len(prompts)

    run = train({"data.train": str(tmp_path / name), "objective.reward": [watch], "train.epochs": 1})
    assert len(seen) == 23 * GROUP + 2  # one record is held out, and validated twice
    for prompt, completion, reference, answer in seen:
        assert type(completion) is type(prompt)
        number = (prompt[0]["content"] if name == "chats.jsonl" else prompt).removeprefix("fox ")
        assert reference == (number if name in ("table.csv", "chats.jsonl") else None)
        assert answer == {"lists.jsonl": [int(number), None], "booleans.jsonl": True}.get(name, reference)
    assert jaxlm.evaluate(run, score=[watch])["data"]["holdout"]["answers"] == 1


def test_a_reward_may_change_its_arguments_and_keep_an_async_lock_from_call_to_call(train, tmp_path):
    chat = [{"role": "user", "content": "fox", "sent": datetime.date(2020, 1, 2)}]
    datasets.Dataset.from_list([{"prompt": chat, "numbers": [1, 2]}] * 3).to_parquet(tmp_path / "chats.parquet")
    lock = asyncio.Lock()

    async def judge(prompt, numbers):
        async with lock:
            await asyncio.sleep(0)
            prompt.append(prompt[0])
            return len(prompt) + numbers.pop()

    async def accuracy(prompts, numbers):
        return await asyncio.gather(*map(judge, prompts, numbers))

    run = train({"data.train": str(tmp_path / "chats.parquet"), "objective.reward": [accuracy]})
    assert logged(run, "train/reward") == {1: 4, 2: 4}
    assert read_jsonl(run / "rollouts.jsonl")[-1]["prompt"] == [chat[0] | {"sent": "2020-01-02"}]


def test_templated_prompts_and_a_source_that_no_reward_can_judge_are_refused(train, prompts_file, tmp_path):
    templated = helpers.write_records(tmp_path / "templated.jsonl", [{"prompt": "<|im_start|>user\nfox"}])
    with pytest.raises(UserError, match="raw_prompt"):
        train({"data.train": str(templated)})
    solved = helpers.write_records(tmp_path / "solved.jsonl", [{"prompt": "fox", "completion": "1"}])
    with pytest.raises(UserError, match=r"No reward can judge .*prompts\.jsonl"):
        train({"data.train": [f"{solved}@1", f"{prompts_file}@1"], "objective.reward": ["number"]})


def test_with_the_task_text_the_model_continues_a_prompt_without_its_template(train, terse):
    """At a very low temperature, every sample is the greedy text."""
    run = train({"data.task": "text", "objective.temperature": 1e-4, "train.steps": 1})
    theirs = helpers.load_in_transformers(terse)
    tokenizer = transformers.AutoTokenizer.from_pretrained(terse)
    for line in read_jsonl(run / "rollouts.jsonl")[::GROUP]:
        ids = tokenizer.encode(line["prompt"])
        new = theirs.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=LIMIT)[0, len(ids) :].tolist()
        assert line["answer"] == tokenizer.decode([token for token in new if token not in END_IDS])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.reward": []}, "needs a reward"),
        ({"objective.reward": ["exact_match"]}, "no record has one"),
        ({"objective.reward": [lambda solution: solution]}, "solution, which is not a column"),
        ({"objective.reward_weights": [1, 2]}, "2 weight"),
        ({"objective.group_size": 1}, "group_size"),
        ({"objective.beta": 0.1}, "kl-weight"),
        ({"objective.kind": "cross_entropy"}, "grpo"),
        ({"from_scratch": True}, "trained model"),
        ({"data.seq_len": 22}, "longer than data.seq_len"),
        ({"checkpoint.best_metric": "val/holdout/loss"}, "is not logged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_cannot_work_is_refused_before_anything_is_written(train, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(changes)
    assert not Path(tmp_path, "run").exists()


@pytest.mark.slow
def test_a_branch_of_a_dpo_run_goes_on_with_a_reward_and_a_reference_of_its_own(config, terse, prompts_file, tmp_path):
    pairs = [{"prompt": str(n), "chosen": "a", "rejected": "the"} for n in range(40)]
    data = {"train": [helpers.write_records(tmp_path / "pairs.jsonl", pairs)], "task": "preference"}
    parent = jaxlm.train(updated(config, {"init_from": terse, "data": data, "objective.kind": "dpo", "train.steps": 2}))
    flags = settings_for(terse, prompts_file, tmp_path / "branch", {"train.steps": 5, "validation.every": 1})
    del flags["init_from"]
    flags |= {"objective.kl_weight": 0.1, "data.seq_len": 48}
    branch = jaxlm.train(None, flags | {"branch_from": str(parent), "validation.score": ["valid_json"]})
    rewards = logged(branch, "val/holdout/reward")
    assert list(logged(branch, "train/reward")) == list(rewards) == [3, 4, 5]
    assert logged(branch, "train/kl")[3] < 1e-8 < logged(branch, "train/kl")[5]
    assert list(logged(branch, "val/holdout/valid_json")) == [3, 4, 5]
    assert f"step {max(rewards, key=rewards.get)}, with val/holdout/reward" in (branch / "summary.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"adapter.kind": "prompt", "adapter.length": 2}, {"train.precision": "fp16"}], ids=str
)
def test_a_soft_prompt_and_fp16_train_on_rewards_too(train, changes):
    run = train(changes)
    assert all(0 < norm < math.inf for norm in logged(run, "train/grad_norm").values())


@pytest.mark.slow
def test_a_dry_run_counts_the_memory_of_sampling(terse, prompts_file, tmp_path):
    report = dry_run(None, settings_for(terse, prompts_file, tmp_path / "run"), timed_steps=1)
    assert "4 prompts, each with 4 answers" in report
    assert "sampling" in report.partition("Memory")[2]
    assert not (tmp_path / "run").exists()


def test_sampling_in_bf16_keeps_an_update_of_lora_that_is_far_smaller_than_the_weights(terse):
    """Every weight is 1, and the update adds 2**-10 to the first column. The input cancels all but that."""
    model = build_model(jaxlm.load(terse)[0].config, AdapterConfig(kind="lora", rank=1, alpha=1))
    model.execution = Execution(dtype="bfloat16")
    weights = {name: jnp.ones(like.shape) for name, like in weights_of(model).items()}
    weights["layers.0.mlp.up_proj.lora_A"] = jnp.zeros((1, 48)).at[0, 0].set(2**-10)
    layer = merge_lora(with_weights(model, weights)).layers[0].mlp.up_proj
    x = jnp.zeros((2, 48), jnp.bfloat16).at[:, :2].set([1, -1])
    np.testing.assert_array_equal(layer(x).astype(float), 2**-10)


def test_the_settings_of_grpo_leave_the_fingerprint_that_other_runs_have_stored():
    assert builtin_objective(ObjectiveConfig(kind="dpo")).fingerprint == " by e0b0e96"
