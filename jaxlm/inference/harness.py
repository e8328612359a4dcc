"""Runs the tasks of lm-evaluation-harness on a jaxlm model, with the results that its `--model hf` would give."""

import contextlib
import difflib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval
import lm_eval.api.model
import lm_eval.tasks
import lm_eval.utils
import tqdm  # type: ignore[import-untyped, unused-ignore]
from lm_eval.api.instance import Instance

from jaxlm.config import updated
from jaxlm.config.sections import Sampling
from jaxlm.console import make_bar
from jaxlm.errors import UserError
from jaxlm.inference.continuations import Continuation, score_continuations
from jaxlm.inference.generation import default_sampling, stream_completions
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer
from jaxlm.tokenizer.chat import Chat
from jaxlm.tokenizer.messages import Dialogue

log = logging.getLogger(__name__)

# The names under which a task may limit the length of an answer, in the harness's order of precedence.
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_DEFAULT_LENGTH = 256
_FILTER_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty")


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
            rows.append(Continuation(row[-(context + 1) :], len(continuation)))  # the last token is only a target

        return list(score_continuations(self._model, rows))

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
        context = self._model.context
        end_ids = self._chat.turn_ends if self._chat else ()
        texts: dict[int, str] = {}
        with make_bar() as bar:
            task = bar.add_task("generation", total=len(requests))
            for options, with_same_options in itertools.groupby(requests, lambda request: request.args[1]):
                first = len(texts)
                sampling = self._sampling_for(options, seed=first)
                max_prompt_length = max(context - sampling.max_new_tokens, context // 2)
                prompts = []
                for request in with_same_options:
                    ids = self.tok_encode(request.args[0])[-max_prompt_length:]
                    prompts.append(ids or [self.prefix_token_id])
                completions = stream_completions(
                    self._model, self._tokenizer, prompts, sampling, [end_ids] * len(prompts)
                )
                for row, completion in completions:
                    texts[first + row] = completion.text
                    bar.advance(task)
        return [texts[index] for index in range(len(requests))]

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
