"""The source of the attention kernel for one shape of heads."""

from dataclasses import dataclass
from importlib.resources import files

import torch

DIMS = (64, 72, 80, 96, 128)
DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
# A tile has this many keys.
KEYS = 128
# A head's first columns are one matrix in shared memory, and any others are a second.
MAIN = 64
_BARRIER_BYTES = 1024
_CONSUMER_ROWS = 64


def read_source(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


def preamble(dtype: torch.dtype, constants: dict[str, int]) -> str:
    """What each of this folder's kernels begins with."""
    defines = [f"#define {name} {value}" for name, value in constants.items()]
    return "\n".join((f'#define DTYPE "{DTYPES[dtype]}"', *defines, read_source("instructions.cuh")))


def unpaged_rows(dim: int) -> int:
    """A third warpgroup hides more of a narrow head's softmax. A wider head leaves it too few registers."""
    return (3 if dim <= 72 else 2) * _CONSUMER_ROWS


@dataclass(frozen=True)
class Program:
    dtype: torch.dtype
    dim: int
    kv_heads: int
    # The query heads that share a KV head.
    group: int = 1
    # The tokens in a block of the KV cache. With 0, keys are not paged, and there is no mask.
    block_size: int = 0

    @property
    def consumers(self) -> int:
        return self.rows // _CONSUMER_ROWS

    @property
    def rows(self) -> int:
        return 2 * _CONSUMER_ROWS if self.block_size else unpaged_rows(self.dim)

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @property
    def rest(self) -> int:
        """The width of the second matrix, which must be one that TMA can swizzle."""
        return next(width for width in (0, 16, 32, 64) if MAIN + width >= self.dim)

    @property
    def box_keys(self) -> int:
        """One copy brings this many keys."""
        return self.block_size or KEYS

    @property
    def stages(self) -> tuple[int, int]:
        """How many tiles of queries, and how many of keys and of values, shared memory holds."""
        return (2, 3) if self.dim <= 80 else (1, 2)

    @property
    def shared_bytes(self) -> int:
        query_stages, kv_stages = self.stages
        tiles = (query_stages * self.rows + 2 * kv_stages * KEYS) * 2 * (MAIN + self.rest)
        results = self.rows * (2 * self.dim + 16)
        return _BARRIER_BYTES + tiles + results

    def source(self) -> str:
        has_narrow_rest = 0 < self.rest < MAIN
        constants = {
            "DIM": self.dim,
            "REST": self.rest,
            "HAS_NARROW_REST": int(has_narrow_rest),
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "PAGED": int(self.block_size > 0),
            "KEYS": KEYS,
            "BOX_KEYS": self.box_keys,
            "CONSUMERS": self.consumers,
            "QUERY_STAGES": self.stages[0],
            "KV_STAGES": self.stages[1],
            "SHARED_BYTES": self.shared_bytes,
        }
        parts = [preamble(self.dtype, constants), self._scores_function()]
        if has_narrow_rest:
            parts.append(self._result_function("wgmma_result", MAIN))
            parts.append(self._result_function("wgmma_rest", self.dim - MAIN))
        else:
            parts.append(self._result_function("wgmma_result", self.dim))
        parts.append(read_source("attention.cu"))
        return "\n".join(parts)

    def _scores_function(self) -> str:
        """Both operands are in shared memory. Without `add`, the product replaces what the registers held."""
        instruction, outputs = self._wgmma(KEYS)
        a, b, add = (f"%{KEYS // 2 + index}" for index in range(3))
        text = f"{{.reg .pred add; setp.ne.b32 add, {add}, 0; {instruction}, {a}, {b}, add, 1, 1, 0, 0;}}"
        statement = f'asm volatile("{text}" : {outputs} : "l"(a), "l"(b), "r"(add));'
        return f"INLINE void wgmma_scores(float* d, u64 a, u64 b, int add) {{ {statement} }}"

    def _result_function(self, name: str, columns: int) -> str:
        """The weights are in four registers. The last flag says that the values have a row for each key."""
        instruction, outputs = self._wgmma(columns)
        *a, b = (f"%{columns // 2 + index}" for index in range(5))
        text = f"{instruction}, {{{', '.join(a)}}}, {b}, 1, 1, 1, 1;"
        statement = f'asm volatile("{text}" : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));'
        return f"INLINE void {name}(float* d, const u32* a, u64 b) {{ {statement} }}"

    def _wgmma(self, columns: int) -> tuple[str, str]:
        """A wgmma names each register of its result. Returns the instruction up to those, and them as C++ operands."""
        dtype = DTYPES[self.dtype]
        registers = ", ".join(f"%{index}" for index in range(columns // 2))
        outputs = ", ".join(f'"+f"(d[{index}])' for index in range(columns // 2))
        return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {{{registers}}}", outputs
