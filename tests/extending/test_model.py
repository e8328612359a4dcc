import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlm
from examples.own_attention import build
from jaxlm import UserError, nn
from jaxlm.cli import main
from jaxlm.config import updated
from jaxlm.runs.folder import RunFolder
from tests import helpers
from tests.helpers import assert_close, logged

IDS = helpers.random_ids(2, 12)


class Plain(nnx.Module):
    """Made of Flax's own layers, with a constant, a vector of no known role, and dropout."""

    def __init__(self, config, *, rngs, rate=0.2):
        self.embed = nnx.Embed(config.vocab_size, 16, rngs=rngs)
        self.layers = nnx.Sequential(nnx.Linear(16, 24, rngs=rngs), nnx.relu, nnx.Dropout(rate, rngs=rngs))
        self.gain = nnx.Param(jnp.full(24, 0.5))
        self.head = nnx.Linear(24, config.vocab_size, rngs=rngs)
        self.counts = jnp.arange(1, 33)

    def __call__(self, ids):
        x = self.embed(ids)
        x += x.cumsum(1) / self.counts[: ids.shape[1], None].astype(x.dtype)
        return self.head(self.gain[...] * self.layers(x))


def greedy(model, tokenizer, count):
    """Continues "the" with one whole forward pass for each token, and no cache."""
    ids = tokenizer.encode("the")
    for _ in range(count):
        padded = ids + [0] * (16 - len(ids))
        ids.append(int(model([padded])[0, len(ids) - 1].argmax()))
    return tokenizer.decode(ids).partition("<|end")[0].removeprefix("the")


@pytest.mark.slow
def test_a_plain_module_trains_as_in_a_plain_loop_when_accumulated_and_sharded(config):
    settings = {"train.steps": 3, "train.micro_batch_size": 2, "parallel": {"device_count": 2, "fsdp": 2}}
    settings |= {"schedule": {"kind": "constant", "warmup": 0}, "optimizer": {"lr": 1.0, "clip_norm": 0}}

    def without_dropout(config, rngs):
        return Plain(config, rngs=rngs, rate=0)

    run = jaxlm.train(config, settings, model=without_dropout, optimizer=optax.sgd)
    model = without_dropout(config.model, nnx.Rngs(config.train.seed))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        def loss(model):
            nats = optax.softmax_cross_entropy_with_integer_labels(model(batch.tokens), batch.targets)
            return jnp.average(nats, weights=batch.weights)

        optimizer.update(model, nnx.grad(loss)(model))

    loaded, tokenizer = jaxlm.load(run, model=without_dropout)
    with helpers.open_corpus(tokenizer, train=list(config.data.train), seq_len=32) as corpus:
        for first in (0, 8, 16):
            step(model, optimizer, corpus.batch(first, first + 8))
    assert_close(loaded(IDS), model(IDS), 1e-5)
    assert jaxlm.generate(loaded, tokenizer, "the", temperature=0, max_new_tokens=8) == greedy(loaded, tokenizer, 8)


@pytest.mark.slow
def test_a_plain_modules_dropout_varies_in_training_alone_and_resumes_in_bf16(config, tmp_path):
    settings = {"train.precision": "bf16", "train.freeze": ["embed.*"], "optimizer.kind": "muon", "sample.every": 12}
    config = updated(config, settings | {"train.remat": "full", "checkpoint.every": 6})
    unbroken = jaxlm.train(config, {"run_dir": tmp_path / "unbroken"}, model=Plain)
    helpers.copy_at_step(unbroken, 6, config.run_dir)
    run = jaxlm.train(config, model=Plain)
    helpers.assert_same_run(run, unbroken)
    stored = helpers.saved(RunFolder(run), 12, "optimizer")
    assert stored["mu"].keys() - stored["nu"].keys() == {"layers.layers.0.kernel"}

    model, _ = jaxlm.load(run, model=Plain)
    batch = jaxlm.Batch(IDS)
    np.testing.assert_array_equal(model(IDS), model(IDS))
    first, again, second = (model.logits(batch.with_seeds(0, step)) for step in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, second)
    assert not np.allclose(first, model(IDS))


@pytest.mark.slow
def test_an_own_layer_starts_from_trained_weights_decodes_from_a_cache_and_needs_its_code(
    config, one_layer_llama, tmp_path, capsys, compiled
):
    settings = {"init_from": one_layer_llama, "train.steps": 2, "train.freeze": ["*[!e]_proj.*"]}
    run = jaxlm.train(config, settings, model=build)
    assert "layers.0.self_attn.gate_proj" in capsys.readouterr().err  # the weight that starts fresh
    frozen = "layers.0.self_attn.q_proj.weight"
    np.testing.assert_array_equal(helpers.stored_weights(run)[frozen], helpers.stored_weights(one_layer_llama)[frozen])
    model, tokenizer = jaxlm.load(run, model=build)
    assert jaxlm.generate(model, tokenizer, "the", temperature=0, max_new_tokens=8) == greedy(model, tokenizer, 8)
    assert "jit(_step)" in compiled

    for command in (
        "generate {} --prompt a",
        "export {} {}",
        "import {} {}",
        "train --run-dir {}",
        "train --init-from {} --run-dir {} --data.train builtin",
    ):
        assert main(command.format(run, tmp_path / "out").split()) == 2
        message = capsys.readouterr().err
        assert "model=" in message
        assert "own_attention.build" in message
    with pytest.raises(UserError, match="code"):
        jaxlm.export(model, tmp_path / "out")
    with pytest.raises(UserError, match=r"layers\.0\.self_attn\.gate_proj"):
        jaxlm.load(run, model=lambda config: nn.Decoder(config))
    with pytest.raises(UserError, match="gate_proj"):
        jaxlm.train(config, settings | {"train.steps": 3}, model=lambda config: nn.Decoder(config), allow_changes=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_own_layer_is_gathered_by_layer_and_takes_lora(config, tmp_path):
    config = updated(config, {"model.num_hidden_layers": 1, "train.steps": 3})
    alone = jaxlm.train(config, {"run_dir": tmp_path / "alone"}, model=build)
    parallel = {"device_count": 4, "fsdp": 2, "fsdp_gather": "layer"}
    run = jaxlm.train(config, {"parallel": parallel, "train.remat": "full"}, model=build)
    assert logged(run, "train/loss") == pytest.approx(logged(alone, "train/loss"), rel=1e-5)

    seen = []
    lora = {"kind": "lora", "targets": ["gate_proj"]}
    settings = {"init_from": run, "run_dir": tmp_path / "lora", "adapter": lora, "train.steps": 2}
    adapted = jaxlm.train(config, settings, model=build, callbacks=[jaxlm.every(2, lambda run: seen.append(run.model))])
    assert "layers.0.self_attn.gate_proj.lora_A" in helpers.saved(RunFolder(adapted), 2, "params")
    assert_close(jaxlm.load(adapted, model=build)[0](IDS), seen[0](IDS), 1e-5)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (nn.Linear(2, 2), {}, "model=.*function"),
        (lambda: 3, {}, r"nnx\.Module"),
        (lambda: nn.Embedding(320, 7), {}, r"\[8, 32, 7\]"),
        (lambda rngs: nnx.BatchNorm(3, rngs=rngs), {}, "(?i)batch ?(stat|norm)"),
        (lambda config: nn.Decoder(updated(config, {"hidden_size": 8})), {}, "hidden_size"),
        (Plain, {"data.mask_documents": True}, "documents"),
    ],
)
def test_a_wrong_model_is_refused_before_anything_is_written(config, model, settings, message):
    with pytest.raises(UserError, match=message):
        jaxlm.train(config, settings, model=model)
    assert not Path(config.run_dir).exists()


def test_a_model_in_memory_exports_and_evaluates_as_its_run_does(trained_run, corpus_file, tmp_path, capsys):
    model, tokenizer = jaxlm.load(trained_run)
    assert main(["evaluate", str(trained_run), "--data", str(corpus_file), "--limit", "20", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert jaxlm.evaluate(model, tokenizer=tokenizer, data=[corpus_file], limit=20) == printed
    assert jaxlm.evaluate(trained_run, data=corpus_file, limit=20) == printed

    model.norm.weight[...] *= 2
    out = jaxlm.export(model, tmp_path / "out", tokenizer=tokenizer)
    assert_close(helpers.torch_logits(helpers.load_in_transformers(out), IDS), 2 * jaxlm.load(trained_run)[0](IDS))
    assert jaxlm.load(out)[1].fingerprint == tokenizer.fingerprint
    model.norm.eps = 1.0  # which no config.json would say
    with pytest.raises(UserError, match="change"):
        jaxlm.export(model, tmp_path / "other")
    with pytest.raises(UserError, match="tokenizer"):
        jaxlm.evaluate(model, data=[corpus_file])
