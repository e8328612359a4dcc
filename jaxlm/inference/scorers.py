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
assistant message if its prompt is a list of messages, and otherwise a text. The function may be `async`.

`**columns` holds only those lists. To get TRL's `trainer_state`, name it as a parameter; it has `global_step` and
`max_steps`. The parameters `log_extra` and `log_metric` are filled too, and log nothing. CSV cells are strings.
"""

import asyncio
import copy
import functools
import inspect
import itertools
import json
import math
import numbers
import re
import runpy
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxlm.config.sections import BUILT_IN_SCORERS
from jaxlm.data.prompts import Prompt
from jaxlm.data.tasks.prompts import PromptRecords
from jaxlm.errors import UserError, reason
from jaxlm.files import local
from jaxlm.inference.answering import Answer
from jaxlm.threads import in_background

Score = float | None
ScorerRef = str | Callable[..., Any]
"""A built-in scorer's name, `FILE.py:FUNCTION`, or a function."""

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
_NOT_JSON = object()
_OTHER_METRICS = ("loss", "perplexity", "bits_per_byte", "targets", "objective", "answers")
_METRICS_OF_TARGETS = ("accuracy", "margin")  # of labelled texts and pairs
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

    def check(self, prompts: Sequence[Prompt], columns: Iterable[str]) -> None:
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
    allows_nan: bool = True
    """Whether NaN means the same as None, as it does in TRL."""

    def check(self, prompts: Sequence[Prompt], columns: Iterable[str]) -> None:
        """Refuses records that lack a column which the function needs."""
        available = [*_ALWAYS_GIVEN, *columns]
        for name, parameter in inspect.signature(self.function).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            is_required = not is_variadic and parameter.default is parameter.empty
            if is_required and name not in (*available, *_GIVEN_IF_NAMED):
                raise UserError(
                    f"The scorer {self.name} takes {name}, which is not a column of the records. "
                    f"It can take {', '.join(available):.300}."
                )

    def __call__(self, answers: Sequence[Answer], columns: Iterable[str], step: int, last_step: int) -> list[Score]:
        call = functools.partial(self._call, columns=list(columns), step=step, last_step=last_step)
        try:
            scores = call(answers)
        except UserError as error:
            raise _with_record(error, call, answers) from error.__cause__
        return [self._check_score(score, answer) for score, answer in zip(scores, answers, strict=True)]

    def _call(self, answers: Sequence[Answer], columns: Iterable[str], step: int, last_step: int) -> Sequence[Any]:
        arguments = self._make_arguments(answers, columns, step, last_step)
        try:
            result = self.function(**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(_without_exit(result), _event_loop()).result()
        except (Exception, SystemExit) as error:  # a scorer that runs an answer as code may meet an exit() in it
            raise UserError(f"The scorer {self.name} failed{_describe_failure(error)}") from error

        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            raise UserError(
                f"The scorer {self.name} must return a list with one number for each of its {len(answers)} "
                f"completions, and not {result!r:.80}."
            )
        return scores

    def _make_arguments(
        self, answers: Sequence[Answer], columns: Iterable[str], step: int, last_step: int
    ) -> dict[str, Any]:
        """The function gets copies, since it may change them, and a record is read again for each answer and epoch."""
        arguments: dict[str, Any] = {"references": [answer.prompt.reference for answer in answers]}
        for name in columns:
            arguments[name] = [copy.deepcopy(answer.prompt.columns.get(name)) for answer in answers]
        arguments["prompts"] = [copy.deepcopy(answer.prompt.content) for answer in answers]
        arguments["completions"] = [_as_completion(answer) for answer in answers]
        arguments["completion_ids"] = [list(answer.completion.token_ids) for answer in answers]

        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        if "trainer_state" in parameters:
            arguments["trainer_state"] = SimpleNamespace(global_step=step, max_steps=last_step)
        for name in parameters.keys() & {"log_extra", "log_metric"}:
            arguments[name] = lambda *_, **__: None
        return arguments

    def _check_score(self, score: Any, answer: Answer) -> Score:
        if hasattr(score, "item"):  # a scalar of NumPy, JAX or PyTorch
            score = score.item()
        if score is None or (self.allows_nan and score != score):
            return None
        if not isinstance(score, numbers.Real | Decimal) or not math.isfinite(score):
            raise UserError(
                f"The scorer {self.name} returned {score!r:.60}. A score must be a finite number or None.\n"
                f"The record is {_describe_record(answer)}, and the answer was {answer.completion.text!r:.200}."
            )
        return float(score)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """An async client belongs to one loop, so all calls share it. It has a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    in_background(loop.run_forever, name="scorers")
    return loop


async def _without_exit(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except SystemExit as error:  # it would end the loop
        raise RuntimeError(f"it called exit({error.code!r})") from error


def _with_record(error: UserError, call: Callable[[Sequence[Answer]], object], answers: Sequence[Answer]) -> UserError:
    """Finds the record that a scorer has failed on, by calling it again on one record at a time."""
    for _, of_one_record in itertools.groupby(answers, lambda answer: id(answer.prompt)):
        group = list(of_one_record)
        try:
            call(group)
        except UserError as alone:
            return UserError(f"{alone}\nThe record is {_describe_record(group[0])}.")
    return UserError(
        f"{error}\nIt did not fail on any record alone. The batch began with {_describe_record(answers[0])}."
    )


def _describe_record(answer: Answer) -> str:
    return f"{answer.prompt.place} ({answer.prompt.question!r:.200})"


Scorer = BuiltInScorer | OwnScorer


def load_scorers(refs: ScorerRef | Sequence[ScorerRef], only_prompts: bool = False) -> list[Scorer]:
    """This runs each file that is named. So it must get only names that the user has given, and none from a run."""
    if isinstance(refs, str) or callable(refs):
        refs = [refs]
    taken = _OTHER_METRICS if only_prompts else (*_OTHER_METRICS, *_METRICS_OF_TARGETS)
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
        if scorer.name in (*taken, *(other.name for other in scorers)):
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


def list_columns(records: Iterable[Prompt | PromptRecords]) -> list[str]:
    """Returns the columns that a scorer gets by name. As in TRL, those are all but `prompt` and `completion`."""
    names: dict[str, None] = {}
    for one in records:
        names |= dict.fromkeys(map(str, one.columns))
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


def _describe_failure(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f" at {frame.filename}, line {frame.lineno}: {type(error).__name__}: {reason(error)}."
