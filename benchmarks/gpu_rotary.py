"""The rotary kernel on Keye's heads, against a plain copy of as many bytes, and against torch.compile."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
import typer
from torch import Tensor
from triton.testing import do_bench

from triptych.runtime.kernels import torch_ops
from triptych.runtime.kernels.gpu import ops as gpu_ops
from triptych.runtime.rotary import Angles, Layout, Rotary

HEADS, KV_HEADS, DIM = 32, 8, 128
# name: (layout, sections, adjacent pairs, normed)
CASES: dict[str, tuple[Layout, list[int], bool, bool]] = {
    "Keye": ("bands", [16, 24, 24], False, True),
    "Qwen2.5-VL": ("bands", [16, 24, 24], False, False),
    "Qwen3-VL": ("interleaved", [24, 20, 20], False, True),
    "ERNIE": ("time_last", [22, 22, 20], True, False),
    "GLM-4V": ("bands", [8, 12, 12], True, False),
}


def turn(rotate: Callable[..., None], qk: Tensor, rotary: Rotary, positions: Tensor, norms: object) -> None:
    rotate(qk, Angles(rotary, positions), HEADS, norms, 1e-6)


def functional(qk: Tensor, table: Tensor, adjacent: bool, weights: Tensor | None) -> Tensor:
    """For torch.compile. The angles and each head's norm are given, and the result is a new tensor."""
    x, (cos, sin) = qk.float(), table.chunk(2, dim=1)
    if weights is not None:
        x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weights
    x = x[..., : 2 * cos.shape[-1]]
    first, second = (x[..., ::2], x[..., 1::2]) if adjacent else x.chunk(2, dim=-1)
    turned = (first * cos - second * sin).to(qk.dtype), (second * cos + first * sin).to(qk.dtype)
    return torch.stack(turned, dim=-1 if adjacent else -2)


def main(tokens: int = 8192) -> None:
    print(torch.cuda.get_device_name(), torch.__version__)
    device, timed = torch.device("cuda"), partial(do_bench, return_mode="median")
    for name, (layout, sections, adjacent, normed) in CASES.items():
        part = 2 * sum(sections) / DIM
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections, "partial_rotary_factor": part}
        rotary = Rotary.of(SimpleNamespace(rope_parameters=rope), DIM, device, layout, adjacent)
        # As in the engine, the values lie between one token's keys and the next one's queries.
        qk = torch.randn(tokens, HEADS + 2 * KV_HEADS, DIM, device=device).bfloat16()[:, : HEADS + KV_HEADS]
        norms = (1 + torch.randn(2, DIM, device=device).bfloat16() / 10).unbind() if normed else None
        given, exact = (rotary, torch.randint(40_960, (tokens, 3), device=device)), qk.float()
        turn(torch_ops.rotate_, exact, *given, norms and tuple(norm.float() for norm in norms))
        turn(gpu_ops.rotate_, qk, *given, norms)
        torch.testing.assert_close(qk.float(), exact, atol=1e-3, rtol=2**-7)

        source = qk[..., : 2 * sum(sections)].contiguous()
        copy = timed(partial(torch.empty_like(source).copy_, source))
        compiled = torch.compile(functional, dynamic=False)
        weights = torch.cat((norms[0].expand(HEADS, -1), norms[1].expand(KV_HEADS, -1))) if norms else None
        times = {
            "Triton": timed(partial(turn, gpu_ops.rotate_, qk, *given, norms)),
            "torch.compile": timed(partial(compiled, qk, Angles(*given).table, adjacent, weights)),
            "torch": timed(partial(turn, torch_ops.rotate_, qk, *given, norms)),
        }
        figures = ", ".join(f"{key} {ms * 1000:.0f} us ({copy / ms:.0%})" for key, ms in times.items())
        print(f"{name}: copy {copy * 1000:.0f} us ({2 * source.nbytes / copy / 1e9:.2f} TB/s), {figures}")


if __name__ == "__main__":
    typer.run(main)
