"""Every test runs on a CPU split into eight virtual devices, with caches of its own and no network.

The environment is set before anything else is imported, because JAX and the Hub's client read it on import. Commands
that a test starts inherit it.
"""

import gc
import importlib.metadata
import os
import sys
import tempfile

_scratch = tempfile.TemporaryDirectory(prefix="jaxlm-tests-", ignore_cleanup_errors=True)

# No test sees the user's caches or credentials, and no library reports to its makers.
os.environ.update(
    JAXLM_CACHE=_scratch.name,
    HF_TOKEN_PATH=f"{_scratch.name}/token",
    HF_DATASETS_CACHE=f"{_scratch.name}/datasets",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TRL_EXPERIMENTAL_SILENCE="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_DATA_DIR=f"{_scratch.name}/wandb",
    WANDB_CACHE_DIR=f"{_scratch.name}/wandb",
    WANDB_CONFIG_DIR=f"{_scratch.name}/wandb",
    WANDB_ARTIFACT_DIR=f"{_scratch.name}/wandb",
)
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")

# Tiny models take far longer to compile than to run. So LLVM does not optimize, and XLA generates code with its older
# emitters, which are three times as quick. To test with the compiler that users get, run
#     JAX_DISABLE_MOST_OPTIMIZATIONS=0 XLA_FLAGS= make test
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
_xla_flags = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones lack those emitters, and abort on the flag
    _xla_flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _xla_flags)

# Each program, however small, is compiled once for all of pytest's workers and the commands that they start.
# To keep the programs from one call of pytest to the next, set JAXLM_TEST_XLA_CACHE to a folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.get("JAXLM_TEST_XLA_CACHE", f"{_scratch.name}/xla")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

# Idle threads of torch and numpy spin, which takes the other worker's core.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

# Without bytecode, every command that a test starts would compile jaxlm's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# By default, Python spends a quarter of the imports' time on looking for garbage among their objects.
gc.set_threshold(100_000, 10, 10)

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402
from jax._src import compilation_cache  # noqa: E402

import jaxlm  # noqa: E402
from jaxlm import hub  # noqa: E402
from jaxlm.config import updated  # noqa: E402
from jaxlm.console import LOGGERS  # noqa: E402
from jaxlm.data.readers import columns  # noqa: E402
from jaxlm.tokenizer.loading import load_tokenizer, train_bpe  # noqa: E402
from tests import helpers  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and later collections need not visit their objects


@pytest.fixture(scope="session", autouse=True)
def programs_stay_loaded():
    """Keeps the latest compiled programs in memory. Loading them from the cache takes a quarter of a small run."""
    load = compilation_cache.get_executable_and_time
    loaded = {}  # from the least to the most recently used

    def load_once(key, *arguments):
        executable, seconds = loaded.pop(key, None) or load(key, *arguments)
        if executable is not None:
            loaded[key] = executable, seconds
        if len(loaded) > 32:  # each holds hundreds of memory maps, and Linux allows a process 65,530
            del loaded[next(iter(loaded))]
        return executable, seconds

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilation_cache, "get_executable_and_time", load_once)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Skips fsync, which a small run calls 130 times. Only a power cut could tell. Subprocesses still call it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def hub_only_when_marked(request, monkeypatch):
    """Unless a test is marked `hub`, points the Hub's client at a loopback port on which nothing listens."""
    if request.node.get_closest_marker("hub") is None:
        helpers.point_hub_at(monkeypatch, f"http://127.0.0.1:{helpers.closed_port()}")


@pytest.fixture
def said(caplog, monkeypatch):
    """A function that returns everything logged in the test so far, in lines such as "WARNING: ..."."""
    for logger in LOGGERS:
        monkeypatch.setattr(logger, "handlers", [caplog.handler])
        monkeypatch.setattr(logger, "propagate", False)
        caplog.set_level("INFO", logger.name)
    columns.log_once.cache_clear()
    return lambda: "\n".join(f"{record.levelname}: {record.getMessage()}" for record in caplog.records)


@pytest.fixture(autouse=True)
def no_closing_plot(monkeypatch):
    """Skips plot.png, which takes a third of a small run. Session fixtures run before this one, so theirs have it."""
    monkeypatch.setattr("jaxlm.reporting.summary.plot", lambda *arguments: None)


@pytest.fixture
def smollm2():
    """The Hub id of a real model, which is downloaded. The test is skipped if the Hub is out of reach."""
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
    """One tokenizer with ChatML's tokens and template, as jaxlm loads it and as transformers does."""
    folder = tmp_path_factory.mktemp("chat")
    theirs = helpers.chat_tokenizer(tokenizer, folder)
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
    helpers.write_config(tmp_path / "small.py", base_config)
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


@pytest.fixture(scope="session")
def one_layer_llama(tmp_path_factory, tokenizer):
    """Like `hf_folder`, with one layer, for a test that compiles a step of its own and needs no depth."""
    folder = tmp_path_factory.mktemp("one-layer-llama")
    helpers.torch_llama(num_hidden_layers=1).save_pretrained(folder)
    tokenizer.save(folder)
    return folder


@pytest.fixture(scope="session")
def tuned(tokenizer, tmp_path_factory):
    """A Llama of one layer with large random weights, and a tokenizer with the ChatML template."""
    folder = tmp_path_factory.mktemp("tuned")
    helpers.chat_tokenizer(tokenizer, folder)
    helpers.torch_llama(vocab_size=322, num_hidden_layers=1).save_pretrained(folder)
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
