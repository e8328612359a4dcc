"""Runs the tasks of lm-evaluation-harness on a jaxlm model, with the results that its `--model hf` would give."""

import collections
import contextlib
import difflib
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import jax
import jax.numpy as jnp
import lm_eval
import lm_eval.api.model
import lm_eval.tasks
import lm_eval.utils
import numpy as np
import tqdm  # type: ignore[import-untyped, unused-ignore]
from jaxtyping import Array, Bool, Float, Int
from lm_eval.api.instance import Instance

from jaxlm.config import updated
from jaxlm.config.sections import Sampling
from jaxlm.console import track
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.inference.decoding import next_power_of_two
from jaxlm.inference.generation import continue_ids, default_sampling
from jaxlm.inference.scoring import scoring_batch_size
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.messages import Dialogue

log = logging.getLogger(__name__)

T = TypeVar("T")

# The names under which a task may limit the length of an answer, in the harness's order of precedence.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_DEFAULT_LENGTH = 256
_FILTER_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty")
_GENERATION_BATCH_SIZE = 16


def evaluate_tasks(
    model: LanguageModel, tokenizer: Tokenizer, tasks: Sequence[str], limit: int | None, shots: int | None, chat: bool
) -> dict[str, dict[str, float]]:
    """Returns the metrics of each task. A task is the name of one in the harness, or a YAML file that defines one."""
    if not model.config.causal:
        raise UserError("The harness's tasks need a model that predicts the next token. Score BERT with --data.")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    names = [task for task in tasks if not Path(task).is_file()]
    manager = lm_eval.tasks.TaskManager(include_defaults=bool(names))
    for name in names:
        if name not in manager.all_tasks:
            similar = ", ".join(difflib.get_close_matches(name, manager.all_tasks)) or "none"
            raise UserError(f"{name} is neither a file nor a task of the harness. Similar tasks: {similar}.")

    harness_model = HarnessModel(model, tokenizer, Chat(tokenizer) if chat else None)
    try:
        with _quiet_harness():
            output = lm_eval.simple_evaluate(
                harness_model,
                tasks=list(tasks),
                task_manager=manager,
                apply_chat_template=chat,
                limit=limit,
                num_fewshot=shots,
                log_samples=False,
                bootstrap_iters=1000,
            )
    except UserError:
        raise
    except Exception as error:
        # A task runs its own templates and code, and loads its own data, so it may raise anything.
        raise UserError(f"The harness failed on {' '.join(tasks)}: {type(error).__name__}: {error!s:.400}") from error
    return {task: _numeric_metrics(results) for task, results in output["results"].items()}


def _numeric_metrics(results: Mapping[str, Any]) -> dict[str, float]:
    """Picks the numbers out of a task's results. The harness names them "metric,filter", as in "acc,none"."""
    metrics = {}
    for name, value in results.items():
        if "," in name and not isinstance(value, str):
            metrics[name.removesuffix(",none")] = float(value)
    return metrics


@contextlib.contextmanager
def _quiet_harness() -> Iterator[None]:
    """Hides the harness's progress bars, and keeps it from running git and pip. It has no setting for either."""
    real_init = tqdm.tqdm.__init__

    def init_hidden_bar(bar: Any, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        real_init(bar, *arguments, **options)

    with (
        mock.patch.object(tqdm.tqdm, "__init__", init_hidden_bar),
        mock.patch("lm_eval.evaluator.get_git_commit_hash", create=True),
        mock.patch("lm_eval.evaluator.add_env_info", create=True),
    ):
        yield


class HarnessModel(lm_eval.api.model.TemplateLM):
    """Presents a jaxlm model through the harness's interface. With `chat`, prompts go through the chat template."""

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, chat: Chat | None = None) -> None:
        super().__init__()
        self._model = model
        self._tokenizer = tokenizer
        self._chat = chat

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:  # the last message is the beginning of the assistant's answer
            return self.apply_chat_template(chat_history[:-1]) + chat_history[-1]["content"]
        assert self._chat is not None
        template = self._chat.template
        return template.render(*template.fit(Dialogue(chat_history, {})), add_generation_prompt=True).text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        start_tokens = self._tokenizer.opening
        if self._chat is None:
            ids = self._tokenizer.encode(string)[len(start_tokens) :]
        else:
            ids = self._tokenizer.encode_marked(string)[0]
        has_start_tokens = ids[: len(start_tokens)] == start_tokens  # a chat template may have written them
        if add_special_tokens is False or has_start_tokens:
            return ids
        return start_tokens + ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding would produce it.

        A request is `(key, prompt, continuation)`. A prompt that is too long loses its beginning.
        """
        context = self._model.context
        rows = []
        for _key, prompt, continuation in requests:
            if len(continuation) > context:
                raise UserError(
                    f"A task's continuation has {len(continuation)} tokens, which is longer than the model's context "
                    f"of {context}. Use a model with a longer context."
                )
            row = (prompt or [self.prefix_token_id]) + continuation
            rows.append(row[-(context + 1) :])  # the last token is only a target

        answers: dict[int, tuple[float, bool]] = {}
        for width, batch_size, indices in _track(self._batch_by_length(rows), "log-likelihood"):
            tokens = np.zeros((batch_size, width + 1), np.int32)
            for place, index in enumerate(indices):
                tokens[place, : len(rows[index])] = rows[index]
            log_probs, is_greedy = jax.device_get(_token_scores(self._model, tokens[:, :-1], tokens[:, 1:]))
            self._model.require_no_overflow(log_probs)
            for place, index in enumerate(indices):
                _key, _prompt, continuation = requests[index]
                end = len(rows[index]) - 1
                start = end - len(continuation)
                log_prob = float(log_probs[place, start:end].sum(dtype=np.float64))
                answers[index] = (log_prob, bool(is_greedy[place, start:end].all()))
        return [answers[index] for index in range(len(rows))]

    def _batch_by_length(self, rows: list[list[int]]) -> list[tuple[int, int, list[int]]]:
        """Groups rows of similar length. Returns each batch's padded width, its padded size, and its rows' indices."""
        indices_by_width = collections.defaultdict(list)
        for index, row in enumerate(rows):
            width = min(_bucket(len(row) - 1), self._model.context)
            indices_by_width[width].append(index)

        batches = []
        for width, indices in sorted(indices_by_width.items()):
            batch_size = min(scoring_batch_size(self._model, width), len(indices))
            for batch in _split(indices, batch_size):
                batches.append((width, batch_size, batch))
        return batches

    def loglikelihood_rolling(self, requests: list[Instance], **_: object) -> list[float]:
        """Returns the log-probability of each whole text. A long text is scored one context window at a time."""
        windows = []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in lm_eval.utils.get_rolling_token_windows(ids, self.prefix_token_id, self._model.context, 1):
                prompt, continuation = lm_eval.utils.make_disjoint_window(window)
                windows.append((index, prompt, continuation))

        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows)
        for (index, _prompt, _continuation), (log_prob, _is_greedy) in zip(windows, scores, strict=True):
            totals[index] += log_prob
        return totals

    def generate_until(self, requests: list[Instance], **_: object) -> list[str]:
        """Returns a generated text for each request, whose `args` are its prompt and its generation options."""
        batches = []
        for _options, with_same_options in itertools.groupby(requests, lambda request: request.args[1]):
            batches += _split(list(with_same_options), _GENERATION_BATCH_SIZE)

        context = self._model.context
        end_ids = self._chat.turn_ends if self._chat else ()
        texts: list[str] = []
        for batch in _track(batches, "generation"):
            sampling = self._sampling_for(batch[0].args[1], seed=len(texts))
            max_prompt_length = max(context - sampling.max_new_tokens, context // 2)
            prompts = []
            for request in batch:
                ids = self.tok_encode(request.args[0])[-max_prompt_length:]
                prompts.append(ids or [self.prefix_token_id])
            completions = continue_ids(self._model, self._tokenizer, prompts, sampling, end_ids=end_ids)
            texts += [completion.text for completion in completions]
        return texts

    def _sampling_for(self, options: Mapping[str, Any], seed: int) -> Sampling:
        """Applies a task's generation options on top of the model's generation_config.json, as `--model hf` does."""
        settings = default_sampling(self._model)
        if not options.get("do_sample", True):
            settings["temperature"] = 0
        elif "temperature" in options:
            settings["temperature"] = options["temperature"]
        elif options.get("do_sample"):
            settings["temperature"] = settings.get("temperature") or 1
        else:  # a task is greedy unless it asks to sample
            settings["temperature"] = 0

        lengths = [options[key] for key in _LENGTH_KEYS if options.get(key) is not None]
        settings["max_new_tokens"] = lengths[0] if lengths else _DEFAULT_LENGTH
        settings["stop"] = options.get("until")
        settings["seed"] = seed
        settings |= {key: options[key] for key in _FILTER_KEYS if key in options}
        return updated(Sampling(), settings)


def _bucket(length: int) -> int:
    """Rounds up to 16, 24, 32, 48, 64 and so on, which gives few programs to compile and little padding."""
    if length <= 16:
        return 16
    power = next_power_of_two(length)
    three_quarters = power * 3 // 4
    return three_quarters if length <= three_quarters else power


def _split(items: list[T], size: int) -> list[list[T]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _track(batches: list[T], kind: str) -> Iterable[T]:
    log.info("Running %s requests, in %d batches.", kind, len(batches))
    return track(batches, kind)


@jax.jit
def _token_scores(
    model: LanguageModel, tokens: Int[Array, "batch time"], targets: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
    """Returns each target's log-probability, and whether it is the likeliest token."""

    def score_token(state_and_target: tuple[Float[Array, " embed"], Int[Array, ""]]) -> tuple[Array, Array]:
        state, target = state_and_target
        logits = model.head(state)  # [vocab]
        return logits[target] - jax.nn.logsumexp(logits), jnp.argmax(logits) == target

    states = model.forward(Batch(tokens)).states.reshape(tokens.size, -1)  # [batch*time, embed]
    log_probs, is_greedy = jax.lax.map(score_token, (states, targets.ravel()), batch_size=model.execution.loss_chunk)
    return log_probs.reshape(tokens.shape), is_greedy.reshape(tokens.shape)
