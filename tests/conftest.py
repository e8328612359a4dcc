"""Every test runs on a CPU split into eight virtual devices, with caches of its own and no network."""

import os
import tempfile

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRL_EXPERIMENTAL_SILENCE="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0")  # datasets would tell a server of its own what it loads
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_DEFAULT_REGION="us-east-1")
_cache = tempfile.TemporaryDirectory(prefix="jaxlm-tests-", ignore_cleanup_errors=True)
os.environ["HF_TOKEN_PATH"] = f"{_cache.name}/token"
os.environ["JAXLM_CACHE"] = _cache.name
os.environ["HF_DATASETS_CACHE"] = f"{_cache.name}/datasets"
os.environ.update({f"WANDB_{name}_DIR": f"{_cache.name}/wandb" for name in ("DATA", "CACHE", "CONFIG", "ARTIFACT")})
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share their parent's
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_cache.name}/xla"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # LLVM's, which take longer than tiny models run
os.environ["OMP_NUM_THREADS"] = "1"  # torch's threads spin, on the core of the other worker

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

import jaxlm  # noqa: E402
from jaxlm import hub  # noqa: E402
from jaxlm.config import updated  # noqa: E402
from jaxlm.console import LOGGERS  # noqa: E402
from jaxlm.data.readers import columns  # noqa: E402
from jaxlm.tokenizer.loading import load_tokenizer, train_bpe  # noqa: E402
from tests import helpers  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def hub_only_when_marked(request, monkeypatch):
    """Points the Hub client at a loopback port on which nothing listens."""
    if request.node.get_closest_marker("hub") is None:
        helpers.point_hub_at(monkeypatch, f"http://127.0.0.1:{helpers.closed_port()}")


@pytest.fixture
def said(caplog, monkeypatch):
    """Everything that has been logged in the test, each line after its level."""
    for logger in LOGGERS:
        monkeypatch.setattr(logger, "handlers", [caplog.handler])
        monkeypatch.setattr(logger, "propagate", False)
        caplog.set_level("INFO", logger.name)
    columns.say_once.cache_clear()
    return lambda: "\n".join(f"{record.levelname}: {record.getMessage()}" for record in caplog.records)


@pytest.fixture(autouse=True)
def no_closing_plot(monkeypatch):
    """It takes a third of a small run. The shared runs, which are made first, have theirs."""
    monkeypatch.setattr("jaxlm.reporting.summary.plot", lambda *arguments: None)


@pytest.fixture
def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        hub.folder_of(name, ["*.json", "model.safetensors"])
    except hub.Unreachable as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(scope="session")
def tokenizer():
    return train_bpe(helpers.sentences(300), 320)


@pytest.fixture(scope="session")
def chatty(tokenizer, tmp_path_factory):
    """A tokenizer with ChatML's tokens and template: jaxlm's, and transformers'."""
    theirs = helpers.chat_tokenizer(tokenizer, folder := tmp_path_factory.mktemp("chat"))
    return load_tokenizer(str(folder)), theirs


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return helpers.write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", helpers.sentences(400))


@pytest.fixture(scope="session")
def base_config(corpus_file):
    return helpers.small_config(corpus_file)


@pytest.fixture
def config(base_config, tmp_path):
    return updated(base_config, {"run_dir": str(tmp_path / "run")})


@pytest.fixture
def config_file(base_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.py").write_text(f"from jaxlm.config import *\ndef config():\n    return {base_config!r}\n")
    return "small.py"


@pytest.fixture(scope="session")
def trained_run(base_config, tmp_path_factory):
    """A finished run. Tests that change it work on a copy."""
    return jaxlm.train(base_config, {"run_dir": str(tmp_path_factory.mktemp("trained") / "run")})


@pytest.fixture(scope="session")
def hf_folder(tmp_path_factory, tokenizer):
    """A Llama with large random weights, as transformers saves it, and a tokenizer."""
    folder = tmp_path_factory.mktemp("llama")
    helpers.torch_llama().save_pretrained(folder)
    tokenizer.save(folder)
    return folder


@pytest.fixture
def compiled():
    """The names of the programs that JAX compiles during the test."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
