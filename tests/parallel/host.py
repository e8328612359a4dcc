"""The programs that each of the two processes in test_hosts.py runs: `python -m tests.parallel.host NAME RANK PORT`.

They read their settings from config.json in the working directory.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax

import jaxlm
from jaxlm.config import ParallelConfig
from jaxlm.errors import Outage, UserError
from jaxlm.parallel import hosts

# These read the files that test_hosts.py writes.
_TUNE = {"init_from": "base", "train.steps": 4, "data.seq_len": 32, "data.chat_template": "chat.jinja"}
PAIRS = _TUNE | {"data.train": "pairs.jsonl", "data.task": "preference", "objective.kind": "dpo"}
SCORED = _TUNE | {"data.train": "chats.jsonl", "data.task": "chat", "adapter": {"kind": "prompt", "length": 2}}
SCORED |= {"validation": {"score": ["scorer.py:length"], "max_new_tokens": 4}, "data.seq_len": 24}
REWARDED = _TUNE | {"data.train": "chats.jsonl", "optimizer.lr": 1e-5, "train.batch_size": 4, "data.seq_len": 24}
REWARDED |= {"objective": {"kind": "grpo", "reward": ["scorer.py:length"], "group_size": 3, "sample_tokens": 4}}


class AfterStep:
    """A callback that runs `action` on host 1 once a step is dispatched. It is never due, so it makes no host wait."""

    def __init__(self, step, action, rank=1):
        self.step = step
        self.action = action
        self.rank = rank

    def due(self, run):
        if run.step == self.step and jax.process_index() == self.rank:
            self.action()
        return False

    def __call__(self, run):
        pass


def own_code(stops):
    """Returns arguments for `jaxlm.train` that replace every part that a user can replace."""
    from examples.own_attention import build
    from examples.own_loss import focal
    from examples.own_optimizer import lion
    from tests.helpers import sentences

    def log_and_stop(run):
        run.log({"logit": run.model([[1, 2]])[0, 1, 3]})
        if stops:
            run.stop()

    callbacks = [jaxlm.every(3, log_and_stop)]
    return {"model": build, "objective": focal, "optimizer": lion, "data": sentences(400), "callbacks": callbacks}


class Host:
    def __init__(self, rank, port):
        self.rank = rank
        self.cluster = {"coordinator": f"127.0.0.1:{port}", "host_count": 2, "host_rank": rank}

    def train(self, name, settings=None, **code):
        """Trains in the folder `name`, and writes how that has ended to NAME.RANK.json."""
        cluster = {"run_dir": name, "parallel": self.cluster | {"device_count": 4, "timeout_seconds": 240}}
        outcome = {"status": 0, "error": ""}
        try:
            jaxlm.train("config.json", cluster | (settings or {}), **code)
        except hosts.CollectiveError as error:
            outcome = {"status": error.status, "error": str(error)}
        except KeyboardInterrupt as error:
            outcome = {"status": None, "error": str(error)}
        Path(f"{name}.{self.rank}.json").write_text(json.dumps(outcome))

    def train_several_runs(self):
        """The hosts stay connected through each of these runs but the last, so one pair of processes serves all."""
        from jaxlm.data.corpus import Corpus
        from tests.helpers import closed_port

        is_second = self.rank == 1
        self.train("different", {"train.seed": self.rank})
        self.train("different_pauses", {"validation.every": 2 + self.rank})
        unreachable = {"data.train": f"http://127.0.0.1:{closed_port()}/a.txt"}
        self.train("unreachable", unreachable if is_second else {})
        self.train("own_code", {"parallel.fsdp": 4}, **own_code(stops=is_second))

        self.train("pairs", PAIRS | {"parallel.fsdp": 4})
        self.train("scored", SCORED)
        self.train("rewarded", REWARDED | {"parallel.fsdp": 4})

        def fail_in_third_step(completions, trainer_state):
            return [1 / (not is_second or trainer_state.global_step != 2)] * len(completions)

        self.train("bad_reward", REWARDED | {"parallel.fsdp": 4, "objective.reward": [fail_in_third_step]})

        terminate = AfterStep(1, lambda: os.kill(os.getpid(), signal.SIGTERM))
        self.train("signalled", {"parallel.fsdp": 2}, callbacks=[terminate])

        def fail_in_fourth_batch(corpus, start, *rest, real=Corpus.batch):
            if is_second and start >= 3 * 8:
                raise Outage("the server is down")
            return real(corpus, start, *rest)

        with mock.patch.object(Corpus, "batch", fail_in_fourth_batch):
            self.train("adapter", {"init_from": "base", "adapter.kind": "lora"})

        stall = AfterStep(2, lambda: time.sleep(1000))
        self.train("stalled", callbacks=[stall, AfterStep(2, skip_ahead_in_time, rank=0)])

    def die_after_saving(self):
        def die():
            while not Path("run/checkpoints/4").exists():
                time.sleep(0.05)
            jax.block_until_ready(jax.live_arrays())  # a death inside a collective makes Gloo abort the other host
            os.kill(os.getpid(), signal.SIGKILL)

        self.train("run", {"parallel.fsdp": 4}, callbacks=[AfterStep(5, die)])

    def fail_on_first_host(self):
        self._fail_on(0)

    def fail_on_second_host(self):
        self._fail_on(1)

    def _fail_on(self, rank):
        with hosts.connect(ParallelConfig(**self.cluster)):
            if self.rank == rank:
                raise UserError("a mistake")
            hosts.gather(0)  # the other host is left in a collective


def skip_ahead_in_time():
    """Makes the clock jump by 1000 s every 3 s. A timeout of 3 s would instead end a slow compilation too."""
    clock = time.monotonic
    start = clock()
    time.monotonic = lambda: clock() + 1000 * ((clock() - start) // 3)


if __name__ == "__main__":
    program, rank, port = sys.argv[1:]
    getattr(Host(int(rank), port), program)()
