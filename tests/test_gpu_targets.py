"""What `make compile-gpu` and `make compile-matrix` conclude from a compiled program."""

import types

import pytest
from compile_matrix import find_slow_paths
from gpu_targets.cards import find_card
from gpu_targets.programs import count_operations

from jaxlm.config import load_config, updated


@pytest.mark.parametrize(
    ("preset", "packed", "card", "precision", "kernels", "faults"),
    [
        ("qwen3_0_6b", False, "4090", "bf16", {"cuDNN attention": 4}, []),
        ("qwen3_0_6b", False, "4090", "bf16", {}, ["cuDNN"]),
        ("qwen3_0_6b", True, "4090", "bf16", {"Triton attention": 6}, []),
        ("qwen3_0_6b", True, "4090", "bf16", {"cuDNN attention": 4}, ["Triton"]),
        ("qwen3_0_6b", True, "t4", "fp16", {}, []),
        ("qwen3_0_6b", False, "t4", "fp32", {}, ["fp32"]),
        ("gemma3_270m", False, "t4", "fp32", {}, []),
        ("gemma3_270m", False, "a100", "bf16", {}, ["Triton"]),
        ("gemma3_270m", False, "h100", "bf16", {}, ["cuDNN"]),
        ("deepseek_v3_small", False, "a100", "bf16", {"cuDNN attention": 4}, ["experts"]),
    ],
)
def test_a_slow_path_is_a_fault_only_where_the_card_has_a_fast_one(preset, packed, card, precision, kernels, faults):
    model = updated(load_config(preset), {"model.n_routed_experts": 16}).model
    plan = types.SimpleNamespace(model=types.SimpleNamespace(config=model), precision=precision)
    found = find_slow_paths(plan, find_card(card), kernels, packed)
    for keyword, fault in zip(faults, found, strict=True):
        assert keyword in fault


def test_kernels_and_collectives_are_counted_by_the_trips_of_their_loops():
    hlo = """
%product (x: bf16[4,4]) -> bf16[4,4] {
  ROOT %d = bf16[4,4]{1,0} dot(%x, %x), lhs_contracting_dims={1}
}
%sum (x: f32[4]) -> f32[4] {
  ROOT %a = f32[4]{0} add(%x, %x)
}
%body (x: bf16[2,4]) -> bf16[4,4] {
  %g = (bf16[2,4]{1,0}, bf16[4,4]{1,0}) all-gather-start(%x), dimensions={0}
  %h = bf16[4,4]{1,0} all-gather-done(%g)
  ROOT %m = bf16[4,4]{1,0} fusion(%h), kind=kCustom, calls=%product
}
ENTRY %main (x: bf16[2,4]) -> f32[4] {
  %w = bf16[4,4]{1,0} while(%x), condition=%more, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %c = bf16[4,4]{1,0} custom-call(%w), custom_call_target="__cudnn$fmhaSoftmax"
  %t = f32[4] custom-call(%c), custom_call_target="__gpu$xla.gpu.triton", backend_config={name = "_attention_forward"}
  %r = f32[4]{0} reduce-scatter(%c), to_apply=%sum
  ROOT %f = f32[4]{0} fusion(%r), kind=kLoop, calls=%sum
}
"""
    kernels, collectives = count_operations(hlo)
    assert kernels == {"matmul": 3, "cuDNN attention": 1, "Triton attention": 1, "other": 1}
    assert collectives == {"all-gather of bf16": 3, "reduce-scatter of f32": 1}
