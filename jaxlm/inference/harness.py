"""Runs lm-evaluation-harness tasks on the JAX model."""

import contextlib
import difflib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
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
from jaxlm.inference.generation import continue_ids, sampling_of
from jaxlm.inference.scoring import rows_at_a_time
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.messages import Dialogue

log = logging.getLogger(__name__)

T = TypeVar("T")

_LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # in the harness's own order
_FILTERS = ("top_k", "top_p", "min_p", "repetition_penalty")
_ROWS_TO_GENERATE = 16


def evaluate_tasks(
    model: LanguageModel, tokenizer: Tokenizer, tasks: Sequence[str], limit: int | None, shots: int | None, chat: bool
) -> dict[str, dict[str, float]]:
    """Each of `tasks` is the name of one of the harness's, or a YAML file that defines one."""
    if not model.config.causal:
        raise UserError("The harness's tasks need a model that predicts the next token, and BERT does not.")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    named = [task for task in tasks if not Path(task).is_file()]
    manager = lm_eval.tasks.TaskManager(include_defaults=bool(named))
    if unknown := [task for task in named if task not in manager.all_tasks]:
        similar = ", ".join(difflib.get_close_matches(unknown[0], manager.all_tasks)) or "none"
        raise UserError(f"{unknown[0]} is neither a file nor a task of the harness. Similar tasks: {similar}.")
    options = {"limit": limit, "num_fewshot": shots, "log_samples": False, "bootstrap_iters": 1000}
    harnessed = Harnessed(model, tokenizer, Chat(tokenizer) if chat else None)
    try:
        with _quiet():
            results = lm_eval.simple_evaluate(
                harnessed, tasks=[*tasks], task_manager=manager, apply_chat_template=chat, **options
            )
    except UserError:
        raise
    except Exception as error:  # a task runs its own templates and code, and loads its own data
        raise UserError(f"The harness failed on {' '.join(tasks)}: {type(error).__name__}: {error!s:.400}") from error
    return {
        task: {
            name.removesuffix(",none"): float(x) for name, x in found.items() if "," in name and not isinstance(x, str)
        }
        for task, found in results["results"].items()
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The harness has no setting against its bars, or against running git and pip for a report that is not used."""

    def hidden(self: Any, *arguments: Any, create: Any = tqdm.tqdm.__init__, **options: Any) -> None:
        create(self, *arguments, **options | {"disable": True})

    unused = {name: mock.Mock() for name in ("get_git_commit_hash", "add_env_info")}
    with (
        mock.patch.object(tqdm.tqdm, "__init__", hidden),
        mock.patch.multiple("lm_eval.evaluator", create=True, **unused),
    ):
        yield


class Harnessed(lm_eval.api.model.TemplateLM):
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, chat: Chat | None = None) -> None:
        super().__init__()
        self._model, self._tokenizer, self._chat = model, tokenizer, chat

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without the generation prompt, the last message is the start of the answer."""
        assert self._chat is not None
        messages = chat_history if add_generation_prompt else chat_history[:-1]
        text = self._chat.template.render(*self._chat.template.fit(Dialogue(messages, {})), ask=True).text
        return text if add_generation_prompt else text + chat_history[-1]["content"]

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        opening = self._tokenizer.opening
        if self._chat is None:
            ids = self._tokenizer.encode(string)[len(opening) :]
        else:
            ids = self._tokenizer.encode_marked(string)[0]
        if add_special_tokens is False or ids[: len(opening)] == opening:  # a template may write the start token
            return ids
        return opening + ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        """Rows of like length go together, and a context that is too long loses its start."""
        context = self._model.context
        if any(len(continuation) > context for _, _, continuation in requests):
            raise UserError(f"A task's continuation is longer than the model's context of {context}.")
        rows = [((before or [self.prefix_token_id]) + after)[-context - 1 :] for _, before, after in requests]
        widths = [min(_bucket(len(row) - 1), context) for row in rows]
        chunks = []
        for width, group in itertools.groupby(sorted(range(len(rows)), key=widths.__getitem__), widths.__getitem__):
            indices, size = list(group), rows_at_a_time(self._model, width)
            size = min(size, len(indices))
            chunks += [(width, size, indices[first : first + size]) for first in range(0, len(indices), size)]

        answers: dict[int, tuple[float, bool]] = {}
        for width, size, indices in _track(chunks, "log-likelihood"):
            grid = np.zeros((size, width + 1), np.int32)
            for line, index in zip(grid, indices, strict=False):
                line[: len(rows[index])] = rows[index]
            log_probs, greedy = jax.device_get(_token_scores(self._model, grid[:, :-1], grid[:, 1:]))
            self._model.require_no_overflow(log_probs)
            for row, index in enumerate(indices):
                end = len(rows[index]) - 1
                span = np.s_[row, end - len(requests[index][2]) : end]
                answers[index] = (float(log_probs[span].sum(dtype=np.float64)), bool(greedy[span].all()))
        return [answers[index] for index in range(len(rows))]

    def loglikelihood_rolling(self, requests: list[Instance], **_: object) -> list[float]:
        windows: list[Any] = [
            (index, *lm_eval.utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in lm_eval.utils.get_rolling_token_windows(
                self.tok_encode(request.args[0], False), self.prefix_token_id, self._model.context, 1
            )
        ]
        sums = [0.0] * len(requests)
        for (index, _before, _after), (log_prob, _greedy) in zip(
            windows, self._loglikelihood_tokens(windows), strict=True
        ):
            sums[index] += log_prob
        return sums

    def generate_until(self, requests: list[Instance], **_: object) -> list[str]:
        runs = [list(run) for _, run in itertools.groupby(requests, lambda request: request.args[1])]
        chunks = [run[at : at + _ROWS_TO_GENERATE] for run in runs for at in range(0, len(run), _ROWS_TO_GENERATE)]
        texts: list[str] = []
        for chunk in _track(chunks, "generation"):
            asked = chunk[0].args[1]
            length = next((asked[name] for name in _LENGTHS if asked.get(name) is not None), 256)
            settings = sampling_of(self._model)  # as in `--model hf`, where a task says nothing else
            temperature = asked.get("temperature", (settings.get("temperature") or 1) if asked.get("do_sample") else 0)
            temperature = temperature if asked.get("do_sample", True) else 0
            settings |= {name: asked[name] for name in _FILTERS if name in asked}
            settings |= {"max_new_tokens": length, "temperature": temperature, "seed": len(texts)}
            sampling = updated(Sampling(), settings | {"stop": asked.get("until")})
            room = max(self._model.context - length, self._model.context // 2)
            prompts = [self.tok_encode(request.args[0])[-room:] or [self.prefix_token_id] for request in chunk]
            ends = self._chat.turn_ends if self._chat else ()
            texts += [one.text for one in continue_ids(self._model, self._tokenizer, prompts, sampling, end_ids=ends)]
        return texts


def _bucket(length: int) -> int:
    """16, 24, 32, 48, 64 and so on: few programs to compile, and little padding."""
    power = max(1 << (length - 1).bit_length(), 16)
    return power * 3 // 4 if power > 16 and length <= power * 3 // 4 else power


def _track(chunks: list[T], what: str) -> Iterable[T]:
    log.info("Running %s requests, in %d batches.", what, len(chunks))
    return track(chunks, what)


@jax.jit
def _token_scores(
    model: LanguageModel, tokens: Int[Array, "batch time"], targets: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
    """Each target's log-probability, and whether it is the likeliest token."""

    def one(token: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = model.head(token[0])
        return logits[token[1]] - jax.nn.logsumexp(logits), jnp.argmax(logits) == token[1]

    states = model.forward(Batch(tokens)).states.reshape(tokens.size, -1)
    scores = jax.lax.map(one, (states, targets.ravel()), batch_size=model.execution.loss_chunk)
    return jax.tree.map(lambda x: x.reshape(tokens.shape), scores)
