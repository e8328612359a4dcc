import numpy as np
import pytest
import torch

import jaxlm
from jaxlm.config import OptimizerConfig
from jaxlm.data.corpus import Corpus
from jaxlm.data.sources import open_sources
from jaxlm.training.schedule import Schedule
from tests import helpers


def torch_schedule(optimizer, warmup, steps, final):
    schedulers = torch.optim.lr_scheduler
    rise = schedulers.LinearLR(optimizer, 1 / warmup, total_iters=warmup - 1)
    return schedulers.SequentialLR(
        optimizer, [rise, schedulers.CosineAnnealingLR(optimizer, steps - warmup, final)], [warmup]
    )


def test_twenty_steps_match_a_plain_pytorch_loop(config, tokenizer, tmp_path):
    source = helpers.randomised(helpers.torch_llama(tie_word_embeddings=True, mlp_bias=True, rms_norm_eps=1e-5), 0.02)
    source.save_pretrained(tmp_path / "start")
    tokenizer.save(tmp_path / "start")
    settings = {"init_from": str(tmp_path / "start"), "train.steps": 20, "train.micro_batch_size": 2}
    run = jaxlm.train(config, settings | {"optimizer.lr": 1e-3, "optimizer.weight_decay": 0.5})

    model = helpers.load_in_transformers(tmp_path / "start")
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    scheduler = torch_schedule(optimizer, 4, 20, 1e-4)
    expected = {"train/loss": [], "train/grad_norm": [], "train/lr": []}
    with Corpus(config.data, open_sources(config.data, {}), tokenizer, config.train.seed) as corpus:
        for step in range(20):
            batch = corpus.batch(8 * step, 8 * step + 8)
            loss = cross_entropy(model, batch)
            loss.backward()
            expected["train/loss"].append(loss.item())
            expected["train/grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            expected["train/lr"].append(scheduler.get_last_lr()[0])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        spans = corpus.validation_sets(None)["holdout"].spans
        validation_loss = cross_entropy(model, corpus.pack(spans, len(spans))).item()

    assert max(expected["train/grad_norm"]) > 1  # so clipping took part
    for key, values in expected.items():
        np.testing.assert_allclose(list(helpers.logged(run, key).values()), values, rtol=1e-4)
    assert helpers.logged(run, "val/holdout/loss")[20] == pytest.approx(validation_loss, rel=1e-4)


def cross_entropy(model, batch):
    targets = torch.tensor(np.where(batch.weights, batch.targets, -100)).long()
    logits = model(torch.tensor(batch.tokens).long()).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.mark.parametrize(("steps", "warmup"), [(200, 100), (199, 19), (5, 0), (1, 0)])
def test_warm_up_shrinks_in_a_run_too_short_for_it(steps, warmup):
    schedule = Schedule.fitted(OptimizerConfig(lr=1.0, warmup_steps=100), steps)
    assert schedule.warmup == warmup
    assert max(map(schedule, range(steps))) == 1
