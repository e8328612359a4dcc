import json
import math

import lm_eval
import lm_eval.tasks
import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import jaxlm
from jaxlm.cli import main
from jaxlm.inference.harness import HarnessModel
from jaxlm.tokenizer.chat import Chat
from tests import helpers
from tests.chats import turns

LONG_TEXT = " ".join(helpers.sentences(12))  # longer than the model's context


def run_evaluate(capsys, *arguments):
    assert main(["evaluate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_loss_perplexity_and_bits_per_byte_match_transformers(hf_folder, tokenizer, tmp_path, capsys):
    texts = helpers.sentences(5)
    ids = [tokenizer.eos_id, *helpers.expected_tokens(texts, tokenizer)]
    targets = len(ids) - 1
    theirs = helpers.torch_llama()
    nats = 0
    for start in range(0, targets, 20):
        row = torch.tensor(ids[start : start + 21])
        nats += torch.nn.functional.cross_entropy(theirs(row[None, :-1]).logits[0], row[1:], reduction="sum").item()
    expected = {
        "loss": nats / targets,
        "perplexity": math.exp(nats / targets),
        "bits_per_byte": nats / math.log(2) / len("".join(texts).encode()),
        "targets": targets,
    }
    file = helpers.write_jsonl(tmp_path / "texts.jsonl", texts)
    found = run_evaluate(capsys, hf_folder, "--data", file, "--seq-len", 20)
    assert found["data"] == {"texts": pytest.approx(expected, rel=1e-4)}


def test_the_flags_that_a_readers_error_suggests_work_for_evaluate_too(hf_folder, tmp_path, capsys):
    (tmp_path / "old.csv").write_text("first,second\nthe dog,a naïve fox\n", "cp1252")
    arguments = [hf_folder, "--data", tmp_path / "old.csv"]
    for flag, value in (("--data.encoding", "cp1252"), ("--data.column", "second")):
        assert main(["evaluate", *map(str, arguments)]) == 2
        assert flag in capsys.readouterr().err
        arguments += [flag, value]
    clean = helpers.write_jsonl(tmp_path / "old.jsonl", ["a naïve fox"])
    assert run_evaluate(capsys, *arguments) == run_evaluate(capsys, hf_folder, "--data", clean)


def load_in_harness(folder):
    """Returns the harness's own model, which `--model hf` runs."""
    return HFLM(str(folder), device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def ours(hf_folder):
    return HarnessModel(*jaxlm.load(hf_folder))


@pytest.fixture(scope="module")
def theirs(hf_folder):
    return load_in_harness(hf_folder)


def answer(model, kind, *requests):
    return getattr(model, kind)([Instance(kind, {}, arguments, index) for index, arguments in enumerate(requests)])


def test_generation_requests_are_answered_as_by_the_harness(ours, theirs):
    (unstopped,) = answer(ours, "generate_until", ("a dog", {"max_gen_toks": 12}))
    for name in ("max_new_tokens", "max_tokens", "max_completion_tokens"):
        assert answer(ours, "generate_until", ("a dog", {name: 12})) == [unstopped]

    stop = next(character for character in unstopped[3:] if character.isalpha())
    requests = [(prompt, {"until": [stop], "max_gen_toks": 12}) for prompt in ("a dog", LONG_TEXT)]
    found = answer(ours, "generate_until", *requests)
    assert found == answer(theirs, "generate_until", *requests)
    assert len(found[0]) < len(unstopped)


def test_likelihood_requests_are_answered_as_by_the_harness(ours, theirs):
    (greedy_text,) = answer(ours, "generate_until", ("a dog", {"max_gen_toks": 12}))
    pairs = [("the ", "fox"), ("", "a dog"), (LONG_TEXT, " stone 12"), ("a dog", greedy_text[:1])]
    pairs += [("the river", " " + word) for word in helpers.WORDS.split()]  # more choices than can share a prompt
    pairs += [("a", text) for text in (" lazy dog", " lazy", " lazy dog", " lazy fox jumps")]  # they begin alike
    texts = [(LONG_TEXT,), ("the",)]
    for kind, requests in (("loglikelihood", pairs), ("loglikelihood_rolling", texts)):
        np.testing.assert_allclose(answer(ours, kind, *requests), answer(theirs, kind, *requests), rtol=1e-4)


def write_multiple_choice_task(folder):
    texts = iter(helpers.sentences(60, seed=3))
    records = []
    for index in range(20):
        question = next(texts)[:30]
        records.append({"q": question, "options": [next(texts)[:20], next(texts)[:20]], "gold": index % 2})
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(helpers.write_records(folder / "task.jsonl", records))},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "brier_score")],
    }
    file = folder / "mine.yaml"
    file.write_text(json.dumps(task))
    return file


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_a_local_task_file_scores_as_in_the_harness(tokenizer, tmp_path, capsys, chat):
    folder = tmp_path / "model"
    helpers.torch_llama(vocab_size=322, max_position_embeddings=256).save_pretrained(folder)
    helpers.chat_tokenizer(tokenizer, folder)
    file = write_multiple_choice_task(tmp_path)
    flags = ["--chat"] if chat else []
    found = run_evaluate(capsys, folder, "--tasks", file, "--shots", 1, *flags)["tasks"]["mine"]

    options = {"task_manager": lm_eval.tasks.TaskManager(include_defaults=False), "apply_chat_template": chat}
    output = lm_eval.simple_evaluate(load_in_harness(folder), tasks=[str(file)], num_fewshot=1, **options)
    expected = output["results"]["mine"]
    assert found["acc"] == expected["acc,none"]
    assert found["acc_norm"] == expected["acc_norm,none"]
    assert found["brier_score"] == pytest.approx(expected["brier_score,none"], rel=1e-4)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_one_start_token_as_in_the_harness(tokenizer, tmp_path, start):
    helpers.torch_llama(vocab_size=322).save_pretrained(tmp_path)
    their_tokenizer = helpers.chat_tokenizer(tokenizer, tmp_path)
    their_tokenizer.add_bos_token = True
    their_tokenizer.chat_template = start + helpers.CHATML
    their_tokenizer.save_pretrained(tmp_path)

    def encode_chat(harness_model):
        return harness_model.tok_encode(harness_model.apply_chat_template(turns("a dog")))

    model, loaded = jaxlm.load(tmp_path)
    found = encode_chat(HarnessModel(model, loaded, Chat(loaded)))
    assert found == encode_chat(load_in_harness(tmp_path))
    assert found.count(0) == 1
