"""A scorer gives each generated answer a number, of which more is better, or None if it cannot judge that answer.

| Built-in scorer | Gives 1, and otherwise 0, if |
|---|---|
| `exact_match` | the answer equals the reference |
| `contains` | the answer contains the reference, in upper or lower case |
| `number` | the last numbers of both are equal, such as `1,200.0` and `1200` |
| `valid_json` | the whole answer is JSON |
| `json_match` | both are JSON with equal values, whatever their spaces and the order of their keys |

They ignore white space at either end, and any reasoning up to `</think>`. A record without a usable reference is not
judged.

Your own scorer is called as TRL calls a reward function, on some records at a time. It gets the lists `prompts`,
`completions`, `completion_ids` and `references`, and a list for each other column. A completion is a list of one
assistant message if its prompt is a list of messages, and otherwise a text. The function may be `async`. If it names
`trainer_state`, that has `global_step` and `max_steps`. `log_extra` and `log_metric` are accepted, and log nothing.
"""

import asyncio
import functools
import inspect
import json
import math
import numbers
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxlm.config.sections import BUILT_IN_SCORERS
from jaxlm.data.prompts import Prompt
from jaxlm.errors import UserError, reason
from jaxlm.files import local
from jaxlm.inference.answering import Answer
from jaxlm.threads import in_background

Score = float | None
ScorerRef = str | Callable[..., Any]
"""A built-in scorer's name, `FILE.py:FUNCTION`, or a function."""

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
_NOT_JSON = object()
_OTHER_METRICS = ("loss", "perplexity", "bits_per_byte", "targets", "accuracy", "margin", "objective", "answers")
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "references")
_GIVEN_IF_NAMED = ("trainer_state", "log_extra", "log_metric")


def exact_match(answer: str, reference: str) -> Score:
    return answer == reference


def contains(answer: str, reference: str) -> Score:
    return reference.casefold() in answer.casefold()


def number(answer: str, reference: str) -> Score:
    expected = _last_number(reference)
    return None if expected is None else _last_number(answer) == expected


def valid_json(answer: str, reference: str) -> Score:
    return is_json(answer)


def json_match(answer: str, reference: str) -> Score:
    expected = _parse_json(reference)
    return None if expected is _NOT_JSON else _parse_json(answer) == expected


_COMPARISONS = dict(zip(BUILT_IN_SCORERS, (exact_match, contains, number, valid_json, json_match), strict=True))


def is_json(text: str) -> bool:
    return _parse_json(text) is not _NOT_JSON


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


def _parse_json(text: str) -> object:
    def parse_number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # in a tuple, because Python takes a bare 1 to be equal to true

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_int=parse_number, parse_float=parse_number, parse_constant=refuse)
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


@dataclass(frozen=True)
class BuiltInScorer:
    name: str

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses records of which it could judge none."""
        if all(self._judge("", prompt.reference) is None for prompt in prompts):
            kind = {"number": " with a number", "json_match": " that is JSON"}.get(self.name, "")
            raise UserError(
                f"{self.name} compares each answer with the record's own, but no record has one{kind}. "
                "If it is under another key, name that as in --data.fields answer=completion."
            )

    def __call__(self, answers: Sequence[Answer], columns: Iterable[str], step: int, last_step: int) -> list[Score]:
        return [self._judge(answer.completion.text, answer.prompt.reference) for answer in answers]

    def _judge(self, answer: str, reference: str | None) -> Score:
        reference = _without_reasoning(reference or "")
        if not reference and self.name != "valid_json":
            return None
        score = _COMPARISONS[self.name](_without_reasoning(answer), reference)
        return None if score is None else float(score)


@dataclass(frozen=True)
class OwnScorer:
    """A reward function in TRL's form."""

    name: str
    function: Callable[..., Any]

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses records that lack a column which the function needs."""
        available = [*_ALWAYS_GIVEN, *list_columns(prompts)]
        for name, parameter in inspect.signature(self.function).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            is_required = not is_variadic and parameter.default is parameter.empty
            if is_required and name not in (*available, *_GIVEN_IF_NAMED):
                raise UserError(
                    f"The scorer {self.name} takes {name}, which is not a column of the records. "
                    f"It can take {', '.join(available):.300}."
                )

    def __call__(self, answers: Sequence[Answer], columns: Iterable[str], step: int, last_step: int) -> list[Score]:
        arguments = self._make_arguments(answers, columns, step, last_step)
        try:
            result = self.function(**arguments)
            if inspect.iscoroutine(result):  # in a thread, because a notebook's own event loop is already running
                result = in_background(functools.partial(asyncio.run, result)).result()
        except Exception as error:  # the user's own code can raise anything
            raise UserError(f"The scorer {self.name} failed{_describe_failure(error)}") from error

        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            raise UserError(
                f"The scorer {self.name} must return a list with one number for each of its {len(answers)} "
                f"completions, and not {result!r:.80}."
            )
        return [self._check_score(score) for score in scores]

    def _make_arguments(
        self, answers: Sequence[Answer], columns: Iterable[str], step: int, last_step: int
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {"references": [answer.prompt.reference for answer in answers]}
        for name in columns:
            arguments[name] = [answer.prompt.columns.get(name) for answer in answers]
        arguments["prompts"] = [answer.prompt.content for answer in answers]
        arguments["completions"] = [_as_completion(answer) for answer in answers]
        arguments["completion_ids"] = [answer.completion.token_ids for answer in answers]

        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        if "trainer_state" in parameters:
            arguments["trainer_state"] = SimpleNamespace(global_step=step, max_steps=last_step)
        for name in parameters.keys() & {"log_extra", "log_metric"}:
            arguments[name] = lambda *_, **__: None
        return arguments

    def _check_score(self, score: Any) -> Score:
        if hasattr(score, "item"):  # a scalar of NumPy, JAX or PyTorch
            score = score.item()
        if score is None or score != score:  # TRL takes NaN as None
            return None
        if not isinstance(score, numbers.Real | Decimal) or math.isinf(score):
            raise UserError(f"The scorer {self.name} returned {score!r:.60}. A score must be a finite number or None.")
        return float(score)


Scorer = BuiltInScorer | OwnScorer


def load_scorers(refs: ScorerRef | Sequence[ScorerRef]) -> list[Scorer]:
    """This runs each file that is named. So it must get only names that the user has given, and none from a run."""
    if isinstance(refs, str) or callable(refs):
        refs = [refs]
    run_file = functools.cache(_run_file)
    scorers: list[Scorer] = []
    for ref in refs:
        scorer: Scorer
        if callable(ref):
            scorer = OwnScorer(name_scorer(ref), ref)
        elif ref in BUILT_IN_SCORERS:
            scorer = BuiltInScorer(ref)
        else:
            file, _, name = str(ref).rpartition(":")
            if not file.endswith(".py"):
                raise UserError(f"There is no scorer {ref}. Give FILE.py:FUNCTION, or {', '.join(BUILT_IN_SCORERS)}.")
            function = run_file(local(file)).get(name)
            if not callable(function):
                raise UserError(f"{file} has no function {name!r}. Give the scorer as {file}:FUNCTION.")
            scorer = OwnScorer(name, function)
        if scorer.name in (*_OTHER_METRICS, *(other.name for other in scorers)):
            raise UserError(f"Two results would be called {scorer.name}. Give that scorer once, or rename it.")
        scorers.append(scorer)
    return scorers


def name_scorer(ref: ScorerRef) -> str:
    """Returns the name under which a scorer's results are reported."""
    if isinstance(ref, str):
        return ref.rpartition(":")[2]
    while isinstance(ref, functools.partial):
        ref = ref.func
    return getattr(ref, "__name__", type(ref).__name__).strip("<>")


def list_columns(prompts: Iterable[Prompt]) -> list[str]:
    """Returns the columns that a scorer gets by name. As in TRL, those are all but `prompt` and `completion`."""
    names: dict[str, None] = {}
    for prompt in prompts:
        names |= dict.fromkeys(map(str, prompt.columns))
    return [name for name in names if name not in ("prompt", "completion")]


def _as_completion(answer: Answer) -> str | list[dict[str, str]]:
    if isinstance(answer.prompt.content, str):
        return answer.completion.text
    return [{"role": "assistant", "content": answer.completion.text}]


def _run_file(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(f"There is no file {file}. Give a scorer as FILE.py:FUNCTION.")
    folder = str(file.resolve().parent)
    if folder not in sys.path:  # the file may import the modules beside it, as a script can
        sys.path.append(folder)
    try:
        return runpy.run_path(str(file))
    except Exception as error:  # the user's own code can raise anything
        raise UserError(f"Running {file} failed{_describe_failure(error)}") from error


def _describe_failure(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f" at {frame.filename}, line {frame.lineno}: {type(error).__name__}: {reason(error)}."
