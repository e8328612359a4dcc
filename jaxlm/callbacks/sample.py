"""Shows what the model writes."""

import logging
import textwrap

import numpy as np

from jaxlm.config.sampling import Sampling
from jaxlm.inference.generation import Completion, Conversation, complete
from jaxlm.parallel.hosts import is_leader
from jaxlm.training.run import Run

log = logging.getLogger(__name__)


class Sample:
    name = "sample"

    def due(self, run: Run) -> bool:
        config = run.stage.config
        if config.data.task == "classification" or not config.sample.every:
            return False
        return run.is_time(config.sample.every) and run.step > run.records.sampled

    def __call__(self, run: Run) -> None:
        config = run.stage.config.sample
        chat = run.stage.config.data.has_turns and bool(run.tokenizer.chat_template)
        sampling = Sampling(config.max_new_tokens, config.temperature, config.top_k, config.top_p, seed=run.step)
        first = (run.step - 1) // config.every * config.count
        turns = range(first, first + config.count) if is_leader() else ()
        model = run.model

        def write() -> list[Completion]:
            try:
                prompts = [self._choose_prompt(run, turn) for turn in turns]
                if chat:
                    return [Conversation(model, run.tokenizer).reply(prompt, sampling) for prompt in prompts]
                return complete(model, run.tokenizer, prompts, sampling)
            except Exception as error:  # noqa: BLE001 - no sample is worth a run
                log.warning("step %d  sampling failed, and training goes on: %s", run.step, error)
                return []

        completions = run.interrupts.wait_for(write)
        run.records.sampled = run.step
        if completions:
            run.records.samples(run.step, [(one.prompt, one.text) for one in completions])
            gap = "\n" if chat else ""
            shown = (textwrap.indent(one.prompt + gap + one.text, "  | ", lambda line: True) for one in completions)
            log.info("step %d  sample:\n%s", run.step, "\n\n".join(shown))

    def _choose_prompt(self, run: Run, turn: int) -> str:
        config, tokenizer = run.stage.config.sample, run.tokenizer
        if not config.prefix_tokens or run.stage.config.data.task != "text":
            return config.prompts[turn % len(config.prompts)]
        spans = next(iter(run.stage.validation.values())).rows
        span = spans[turn % len(spans)][:-1]
        longest = max(np.split(span, np.flatnonzero(span == tokenizer.end_id)), key=len)  # a prefix is of one document
        ids = longest[~np.isin(longest, [tokenizer.end_id, *tokenizer.opening])][: config.prefix_tokens]
        return tokenizer.decode(ids.tolist()).strip("\ufffd")
