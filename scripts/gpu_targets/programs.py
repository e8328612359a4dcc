"""Counts the operations in the text of XLA's optimized HLO."""

import collections
import re

_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}")
_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\((.*)")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


def count_operations(hlo: str) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Counts the kernels and the collectives that one run of the program launches, by kind.

    A loop's body counts once for each trip. A conditional counts as its true branch, which jaxlm's step
    usually takes.
    """
    bodies = {}
    for is_entry, name, body in _COMPUTATION.findall(hlo):
        bodies["ENTRY" if is_entry else name] = body
    kernels = collections.Counter[str]()
    collectives = collections.Counter[str]()

    def visit(name: str, runs: int) -> None:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            opcode = opcode.removesuffix("-start")
            callee = re.search(r"(?:body|calls|to_apply|true_computation)=%([\w.-]+)", rest)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            if callee and opcode in ("while", "conditional", "call", "async"):
                repeats = int(trips[1]) if trips else 1
                visit(callee[1], runs * repeats)
            elif opcode in _COLLECTIVES:
                dtypes = sorted(set(re.findall(r"(\w+)\[", result)))
                collectives[f"{opcode} of {' and '.join(dtypes)}"] += runs
            elif "__cudnn$fmha" in rest:
                kernels["cuDNN attention"] += runs
            elif "__gpu$xla.gpu.triton" in rest:
                kernels["Triton attention" if "_attention_" in rest else "grouped matmul"] += runs
            elif "__cublas" in rest or (callee and " dot(" in bodies[callee[1]]):
                kernels["matmul"] += runs
            elif opcode in ("fusion", "custom-call", "copy", "sort"):
                kernels["other"] += runs

    visit("ENTRY", 1)
    return kernels, collectives
