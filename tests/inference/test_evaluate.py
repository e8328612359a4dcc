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


def evaluated(capsys, *arguments):
    assert main(["evaluate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_loss_perplexity_and_bits_per_byte_are_those_of_transformers(hf_folder, tokenizer, tmp_path, capsys):
    texts = helpers.sentences(5)
    file = helpers.write_jsonl(tmp_path / "texts.jsonl", texts)
    ids = [tokenizer.eos_id, *helpers.expected_tokens(texts, tokenizer)]
    nats = 0
    for start in range(0, len(ids) - 1, 20):
        row = torch.tensor(ids[start : start + 21])
        nats += torch.nn.functional.cross_entropy(
            helpers.torch_llama()(row[None, :-1]).logits[0], row[1:], reduction="sum"
        ).item()
    loss, bits = nats / (len(ids) - 1), nats / math.log(2) / len("".join(texts).encode())
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits, "targets": len(ids) - 1}
    assert evaluated(capsys, hf_folder, "--data", file, "--seq-len", 20)["data"] == {
        "texts": pytest.approx(expected, rel=1e-4)
    }


def test_the_flags_that_a_readers_message_names_work_here_too(hf_folder, tmp_path, capsys):
    (tmp_path / "old.csv").write_text("first,second\nthe dog,a naïve fox\n", "cp1252")
    arguments = [hf_folder, "--data", tmp_path / "old.csv"]
    for remedy, value in (("--data.encoding", "cp1252"), ("--data.column", "second")):
        assert main(["evaluate", *map(str, arguments)]) == 2
        assert remedy in capsys.readouterr().err
        arguments += [remedy, value]
    clean = helpers.write_jsonl(tmp_path / "old.jsonl", ["a naïve fox"])
    assert evaluated(capsys, *arguments) == evaluated(capsys, hf_folder, "--data", clean)


@pytest.fixture(scope="module")
def theirs(hf_folder):
    return HFLM(str(hf_folder), device="cpu", dtype="float32")


@pytest.mark.slow
def test_each_kind_of_request_is_answered_as_by_the_harnesss_own_model(hf_folder, theirs):
    ours, long = HarnessModel(*jaxlm.load(hf_folder)), " ".join(helpers.sentences(12))

    def both(kind, *arguments):
        requests = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return getattr(ours, kind)(requests), getattr(theirs, kind)(requests)

    free = ours.generate_until([Instance("generate_until", {}, ("a dog", {"max_gen_toks": 12}), 0)])[0]
    for name in ("max_new_tokens", "max_tokens", "max_completion_tokens"):
        assert ours.generate_until([Instance("generate_until", {}, ("a dog", {name: 12}), 0)]) == [free]
    stop = next(character for character in free[3:] if character.isalpha())
    found, expected = both("generate_until", *((x, {"until": [stop], "max_gen_toks": 12}) for x in ("a dog", long)))
    assert found == expected
    assert len(found[0]) < len(free)
    found, expected = both("loglikelihood", ("the ", "fox"), ("", "a dog"), (long, " stone 12"), ("a dog", free[:1]))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    np.testing.assert_allclose(*both("loglikelihood_rolling", (long,), ("the",)), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_a_local_task_file_runs_with_and_without_the_chat_template(tokenizer, tmp_path, capsys, chat):
    helpers.torch_llama(vocab_size=322, max_position_embeddings=256).save_pretrained(folder := tmp_path / "model")
    helpers.chat_tokenizer(tokenizer, folder)
    texts = iter(helpers.sentences(60, seed=3))
    records = [
        {"q": next(texts)[:30], "options": [next(texts)[:20], next(texts)[:20]], "gold": n % 2} for n in range(20)
    ]
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(helpers.write_records(tmp_path / "task.jsonl", records))}}
    task |= {"doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": "gold"}
    task |= {"metric_list": [{"metric": name} for name in ("acc", "acc_norm", "brier_score")]}
    (file := tmp_path / "mine.yaml").write_text(json.dumps(task))
    found = evaluated(capsys, folder, "--tasks", file, "--shots", 1, *["--chat"] * chat)["tasks"]["mine"]
    options = {"task_manager": lm_eval.tasks.TaskManager(include_defaults=False), "apply_chat_template": chat}
    theirs = HFLM(str(folder), device="cpu", dtype="float32")
    expected = lm_eval.simple_evaluate(theirs, tasks=[str(file)], num_fewshot=1, **options)["results"]["mine"]
    assert (found["acc"], found["acc_norm"]) == (expected["acc,none"], expected["acc_norm,none"])
    assert found["brier_score"] == pytest.approx(expected["brier_score,none"], rel=1e-4)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_one_start_token_as_in_the_harnesss_own_model(tokenizer, tmp_path, start):
    helpers.torch_llama(vocab_size=322).save_pretrained(tmp_path)
    chatty = helpers.chat_tokenizer(tokenizer, tmp_path)
    chatty.add_bos_token, chatty.chat_template = True, start + helpers.CHATML
    chatty.save_pretrained(tmp_path)
    model, loaded = jaxlm.load(tmp_path)
    ours, theirs = HarnessModel(model, loaded, Chat(loaded)), HFLM(str(tmp_path), device="cpu", dtype="float32")
    found, expected = (one.tok_encode(one.apply_chat_template(turns("a dog"))) for one in (ours, theirs))
    assert found == expected
    assert found.count(0) == 1
