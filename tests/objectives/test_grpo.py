import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import jaxlm
from examples import grpo
from jaxlm import UserError
from jaxlm.config import updated
from tests import helpers
from tests.objectives import with_trl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_examples_loss_and_gradient_are_trls_on_trls_samples(tuned, other, tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 5) for ids in completion_ids]

    options = {"beta": 0.1, "loss_type": "grpo", "num_generations": 4, "per_device_train_batch_size": 8}
    options |= {"max_completion_length": 6, "use_bias_correction_kl": False}
    trainer = trl.GRPOTrainer(
        str(tuned),
        reward,
        trl.GRPOConfig(**options, **with_trl.arguments(tmp_path)),
        datasets.Dataset.from_dict({"prompt": ["a"] * 2}),
        processing_class=transformers.AutoTokenizer.from_pretrained(tuned),
    )
    trainer.ref_model = helpers.load_in_transformers(other)
    trainer.current_gradient_accumulation_steps = 1
    trl.trainer.utils.add_fused_lm_head(trainer.ref_model)
    torch.manual_seed(0)
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([{"prompt": x} for x in ["the fox"] * 4 + ["a dog, then"] * 4])
    expected = trainer.compute_loss(trainer.model, inputs)

    prompts, samples = (
        [ids[mask > 0].tolist() for ids, mask in zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    )
    objective = grpo.GRPO(str(other), group=4, beta=0.1)
    reference, _ = jaxlm.load(other)
    batch = objective.make_batch(prompts, samples, np.array(reward(samples), np.float32), 16)
    loss, gradients = with_trl.differentiate(objective, jaxlm.load(tuned)[0], batch, reference=reference)
    with_trl.assert_same_gradients(loss, gradients, expected, trainer.model)


@pytest.mark.slow
def test_the_example_raises_its_reward_over_two_devices_and_resumes_exactly(one_step, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "reward", lambda answer, solution: float(answer.count(solution)))
    data = [{"prompt": text[:4], "completion": "e"} for text in helpers.sentences(30)]
    settings = {"data": {"task": "chat", "pack": False, "seq_len": 32}, "train": {"steps": 24, "micro_batch_size": 2}}
    config = updated(one_step, settings | {"optimizer": {"beta1": 0.9, "clip_norm": 1}, "checkpoint.every": 20})
    code = {"objective": grpo.GRPO(str(tuned), max_new_tokens=4), "data": data}
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"}, **code)
    rewards = list(helpers.logged(unbroken, "train/reward").values())
    assert np.mean(rewards[-4:]) > 3 * np.mean(rewards[:4])
    helpers.copy_at_step(unbroken, 20, config.run_dir)
    helpers.assert_same_run(jaxlm.train(config, **code), unbroken)


def test_many_prompts_each_get_their_own_ids(tuned):
    model, _ = jaxlm.load(tuned)
    prompts = [row[: 1 + n % 5].tolist() for n, row in enumerate(helpers.random_ids(70, 5))]
    theirs = helpers.load_in_transformers(tuned)
    expected = [theirs.generate(torch.tensor([x]), do_sample=False, max_new_tokens=3)[0, len(x) :] for x in prompts]
    assert jaxlm.generate_ids(model, prompts, temperature=0, max_new_tokens=3) == [x.tolist() for x in expected]
    assert len({tuple(ids) for ids in jaxlm.generate_ids(model, [[5]] * 128, temperature=2, max_new_tokens=3)}) > 120
    with pytest.raises(UserError, match=r"321|322"):
        jaxlm.generate_ids(model, [[322]])
