"""What an optimized program consists of."""

import collections
import re

_INSTRUCTION = re.compile(r"(?m)^ +(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\((.*)")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


def count_operations(hlo: str) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """The kernels and the collectives that one run of an optimized program launches, by kind.

    A loop counts by its trips, and a conditional as its true branch, which is the usual one in jaxlm's step.
    """
    bodies = {
        "ENTRY" if entry else name: body
        for entry, name, body in re.findall(r"(?ms)^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo)
    }
    kernels, collectives = collections.Counter[str](), collections.Counter[str]()

    def visit(name: str, runs: int) -> None:
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            opcode = opcode.removesuffix("-start")
            callee = re.search(r"(?:body|calls|to_apply|true_computation)=%([\w.-]+)", rest)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            if callee and opcode in ("while", "conditional", "call", "async"):
                visit(callee[1], runs * int(trips[1] if trips else 1))
            elif opcode in _COLLECTIVES:
                dtypes = sorted(set(re.findall(r"(\w+)\[", result)))
                collectives[f"{opcode} of {' and '.join(dtypes)}"] += runs
            elif "__cudnn$fmha" in rest:
                kernels["cuDNN attention"] += runs
            elif "__gpu$xla.gpu.triton" in rest:
                kernels["grouped matmul"] += runs
            elif "__cublas" in rest or (callee and " dot(" in bodies[callee[1]]):
                kernels["matmul"] += runs
            elif opcode in ("fusion", "custom-call", "copy", "sort"):
                kernels["other"] += runs

    visit("ENTRY", 1)
    return kernels, collectives
