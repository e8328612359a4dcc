import math
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxlm
from jaxlm import UserError
from jaxlm.checkpoints.run_folder import RunFolder
from jaxlm.checkpoints.store import Progress
from jaxlm.config import load_config, updated
from jaxlm.training import plan
from tests import helpers
from tests.helpers import logged


def tensorboard_values(run):
    data = b"".join(file.read_bytes() for file in sorted((run / "tensorboard").iterdir()))
    while data:
        (length,) = struct.unpack("Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        yield from ((event.step, value) for value in event.summary.value)


def test_a_run_learns_and_records_it(trained_run):
    losses, validation = logged(trained_run, "train/loss"), logged(trained_run, "val/holdout/loss")
    assert losses[1] == pytest.approx(math.log(320), rel=0.02)
    assert list(validation) == [6, 12]
    assert validation[12] < validation[6] < losses[1]
    assert logged(trained_run, "train/tokens")[3] == 3 * 8 * 32
    assert all(logged(trained_run, f"perf/{key}")[12] > 0 for key in ("tokens_per_second", "mfu", "peak_memory_gb"))
    board = {step: value.simple_value for step, value in tensorboard_values(trained_run) if value.tag == "train/loss"}
    assert board == pytest.approx(losses)


def test_the_log_opens_with_a_summary(trained_run):
    log = (trained_run / "train.log").read_text()
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48 + 2 * 32
    assert f"{2 * layer + 32 + 320 * 32:,} ({2 * layer + 32:,} without embeddings)" in log
    assert all(part in log for part in ("1 x cpu", "float32 compute", "blockwise attention", "256 tokens: 8 rows"))
    assert log.index("a step, ") < log.index("Compiled") < log.index("Finished at step 12")


def test_the_step_compiles_once_and_samples_stay_text(config, compiled, capsys):
    prompt = "[bold]<b>the\x1b[2J\u2028"
    run = jaxlm.train(config, {"sample.every": 5, "sample.prompts": [prompt], "checkpoint.every": 3})
    assert compiled.count("jit(train_step)") == 1
    assert all(compiled.count(f"jit({name})") <= 1 for name in ("_summed_loss_on_mesh", "_prefill", "_step"))
    samples = helpers.read_jsonl(run / "samples.jsonl")
    assert [(sample["step"], sample["prompt"]) for sample in samples] == [(5, prompt), (10, prompt), (12, prompt)]
    settings = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 40, "seed": 12}
    assert samples[-1]["text"] == jaxlm.generate(*jaxlm.load(run), prompt, **settings)
    assert "| [bold]<b>the\\x1b[2J" in capsys.readouterr().err
    shown = [value.tensor.string_val[0] for _, value in tensorboard_values(run) if value.tag.startswith("samples")]
    assert shown[0].startswith(b"    [bold]<b>")
    assert RunFolder(run).steps() == [9, 12]


def test_from_scratch_takes_all_but_the_weights(config, hf_folder, tokenizer):
    run = jaxlm.train(
        config, {"init_from": str(hf_folder), "from_scratch": True, "train.steps": 1, "model": {"mlp_bias": True}}
    )
    model, own = jaxlm.load(run)
    assert (model.config.hidden_size, model.config.rope_theta, own.fingerprint) == (48, 500, tokenizer.fingerprint)
    assert model.config.mlp_bias  # an override wins over the source
    assert model.embed_tokens.weight[...].std() < 0.05


def test_the_run_keeps_its_builtin_text(config, monkeypatch):
    run = jaxlm.train(config, {"data.train": ["builtin"], "train.stop_at": 1, "validation.batches": 1})
    text = " ".join(record["text"] for record in helpers.read_jsonl(run / "data" / "builtin.jsonl"))
    assert text.count(" the ") > 5000
    monkeypatch.setattr("jaxlm.data.sources.builtin_jsonl", lambda: b'{"text": "another Python"}')
    assert RunFolder(jaxlm.train(None, {"run_dir": str(run), "train.stop_at": 2})).steps() == [1, 2]


def test_a_diverged_state_is_never_saved(config):
    with pytest.raises(UserError, match="diverged"):
        jaxlm.train(config, {"optimizer.lr": 1e30, "checkpoint.every": 1})
    assert all(math.isfinite(float(abs(x).max())) for x in helpers.stored_weights(config.run_dir).values())


def test_a_failed_background_save_ends_the_run(config, monkeypatch):
    async def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    run = jaxlm.train(config, {"train.stop_at": 2})
    monkeypatch.setattr("orbax.checkpoint._src.path.atomicity.AtomicRenameTemporaryPath.finalize", full)
    with pytest.raises(UserError, match="No space left"):
        jaxlm.train(config, {"checkpoint.keep": 1})
    assert RunFolder(run).steps() == [2]


@pytest.mark.parametrize(
    ("gigabytes", "rows", "remat"), [(100, 4, False), (6, 2, False), (4.2, 4, True), (0.1, 1, True)]
)
def test_the_micro_batch_shrinks_to_fit_before_remat_is_used(monkeypatch, gigabytes, rows, remat):
    monkeypatch.setattr(plan, "free_memory", lambda devices: gigabytes * 1e9)
    config = updated(load_config("smollm2_135m"), {"data.seq_len": 512, "parallel.device_count": 1})
    chosen = plan.make_plan(config, Progress())
    assert (chosen.micro_batch_size, chosen.model.execution.remat) == (rows, remat)
