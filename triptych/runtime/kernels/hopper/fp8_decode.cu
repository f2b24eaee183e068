// Attention for decoding requests, from a KV cache in FP8. fp8_cache.py defines the constants.
//
// A thread block takes one request's query heads for one KV head, and one split of its keys. Each warp reads whole
// blocks of the cache straight into registers, and multiplies in float16, which holds every FP8 value exactly.
// The matmuls are transposed, keys times queries, because an mma has 16 rows but only 8 columns.
//
// `quad` is lane / 4, and `member` is lane % 4. PTX calls them groupID and threadID_in_group. In an mma, a lane has the
// rows `quad` and `quad + 8`, and two columns in each eight, from `2 * member` on. The order of a head's dimensions
// does not matter, so a lane takes whichever lie together in memory.

constexpr int WARPS = 4;
constexpr int TOKEN_BYTES = 2 * KV_HEADS * DIM;
static_assert(DIM == 32 * WARPS && BLOCK_SIZE == 16 && GROUP <= 8);

struct Words {
  u32 at[4];
};

INLINE Words load_or_zero(const unsigned char* address, bool is_wanted) {
  Words words = {};
  if (is_wanted) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) : "l"(address));
  }
  return words;
}

// Turns four FP8 values into two pairs of float16.
INLINE void widen(u32 word, u32& first, u32& second) {
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(first), "=r"(second) : "r"(word));
}

INLINE u32 float16_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

INLINE float to_float(unsigned short value) {
  float result;
  asm("cvt.f32." DTYPE " %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

INLINE u32 transpose_8x8(u32 pair) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// d += a b, where a is 16 x 16 and b is 16 x 8.
INLINE void mma(float* d, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// A lane's part of one block. Past `num_keys` it has zeros, because what the block's last owner left may be NaN.
struct Block {
  int num_keys;
  Words keys[2][2];  // by row, and by half of the head
  Words values[4];

  INLINE Block(const unsigned char* block, int num_keys, int quad, int member) : num_keys(num_keys) {
    UNROLL for (int i = 0; i < 4; i++) {
      int key = quad + i / 2 * 8;
      keys[i / 2][i % 2] = load_or_zero(block + key * TOKEN_BYTES + i % 2 * 64 + 16 * member, key < num_keys);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      int key = 2 * member + i % 2 + i / 2 * 8;
      values[i] = load_or_zero(block + key * TOKEN_BYTES + KV_HEADS * DIM + 16 * quad, key < num_keys);
    }
  }
};

// What the warps of a thread block have found, for each head.
struct WarpResults {
  float peak[WARPS][GROUP];
  float total[WARPS][GROUP];
  float result[WARPS][GROUP][DIM];
};

// A lane's running softmax for two heads. Element i of `result` is dimension 16 * quad + i / 2, for its head i % 2.
struct Heads {
  int quad;
  int member;
  u32 query[DIM / 8] = {};
  float result[DIM / 4] = {};
  float peak[2] = {-1e30f, -1e30f};
  float total[2] = {};

  INLINE Heads(const unsigned short* queries, int quad, int member) : quad(quad), member(member) {
    if (quad >= GROUP) return;
    UNROLL for (int i = 0; i < DIM / 8; i++) {
      const unsigned short* pair = queries + quad * DIM + i / 8 * 64 + 16 * member + i % 8 * 2;
      query[i] = float16_pair(to_float(pair[0]), to_float(pair[1]));
    }
  }

  INLINE void attend(const Block& block, float scale) {
    float scores[4] = {};
    UNROLL for (int step = 0; step < DIM / 16; step++) {
      u32 keys[4];
      widen(block.keys[0][step / 4].at[step % 4], keys[0], keys[2]);
      widen(block.keys[1][step / 4].at[step % 4], keys[1], keys[3]);
      mma(scores, keys, query + 2 * step);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      scores[i] = quad + i / 2 * 8 < block.num_keys ? scores[i] * scale : __int_as_float(0xff800000);  // -inf
    }
    softmax(scores);
    u32 weights[2];
    UNROLL for (int i = 0; i < 2; i++) weights[i] = transpose_8x8(float16_pair(scores[2 * i], scores[2 * i + 1]));
    UNROLL for (int step = 0; step < DIM / 16; step++) {
      // A register must hold the same dimension of two keys, so their bytes are interleaved.
      u32 order = step % 2 ? 0x7362 : 0x5140;
      u32 values[4];
      widen(__byte_perm(block.values[0].at[step / 2], block.values[1].at[step / 2], order), values[0], values[1]);
      widen(__byte_perm(block.values[2].at[step / 2], block.values[3].at[step / 2], order), values[2], values[3]);
      mma(result + 4 * step, values, weights);
    }
  }

  // Turns a block's scores into weights, in place, and rescales the result of the blocks before.
  INLINE void softmax(float* scores) {
    UNROLL for (int head = 0; head < 2; head++) {
      float highest = fmaxf(peak[head], fmaxf(scores[head], scores[head + 2]));
      UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) {
        highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, lanes));
      }
      float decay = fast_exp2(peak[head] - highest);
      peak[head] = highest;
      scores[head] = fast_exp2(scores[head] - highest);
      scores[head + 2] = fast_exp2(scores[head + 2] - highest);
      total[head] = total[head] * decay + scores[head] + scores[head + 2];
      UNROLL for (int i = head; i < DIM / 4; i += 2) result[i] *= decay;
    }
  }

  INLINE void store(WarpResults& shared, int warp) {
    UNROLL for (int own = 0; own < 2; own++) {
      UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) total[own] += __shfl_xor_sync(WHOLE_WARP, total[own], lanes);
      int head = 2 * member + own;
      if (head >= GROUP) continue;
      if (quad == 0) {
        shared.peak[warp][head] = peak[own];
        shared.total[warp][head] = total[own];
      }
      UNROLL for (int i = 0; i < 16; i++) shared.result[warp][head][16 * quad + i] = result[2 * i + own];
    }
  }
};

// Spans are as in gpu/paged_attention.py, and each has one token or is empty. With one split it writes `out`, and
// otherwise `parts` and `sums`, for `merged_splits` there. `scale` turns a dot product into a score in base 2.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) fp8_decode(
    const unsigned short* queries, const unsigned char* cache, const i64* spans, const i64* block_tables,
    unsigned short* out, float* parts, float* sums, i64 query_stride, int splits, float scale) {
  int kv_head = blockIdx.x % KV_HEADS;
  int split = blockIdx.x / KV_HEADS % splits;
  const i64* span = spans + blockIdx.x / KV_HEADS / splits * 4;
  if (!span[1]) return;
  i64 row = span[0];
  int length = span[2] + 1;
  const i64* table = block_tables + span[3];
  int warp = threadIdx.x / 32;
  int quad = threadIdx.x % 32 / 4;
  int member = threadIdx.x % 4;

  auto find_block = [&](int index) { return index * BLOCK_SIZE < length ? __ldg(table + index) : 0; };
  auto load_block = [&](int index, i64 number) {
    return Block(cache + number * (BLOCK_SIZE * TOKEN_BYTES) + kv_head * DIM, length - index * BLOCK_SIZE, quad, member);
  };
  // The next block, and the number of the one after it, are on their way while a block is multiplied.
  int step = WARPS * splits;
  int index = split * WARPS + warp;
  Block next = load_block(index, find_block(index));
  i64 later_number = find_block(index + step);
  Heads heads(queries + row * query_stride + kv_head * GROUP * DIM, quad, member);
  while (next.num_keys > 0) {
    Block block = next;
    index += step;
    next = load_block(index, later_number);
    later_number = find_block(index + step);
    heads.attend(block, scale);
  }

  __shared__ WarpResults shared;
  heads.store(shared, warp);
  __syncthreads();
  // Each thread merges the warps' results for one dimension.
  for (int head = 0; head < GROUP; head++) {
    float peak = shared.peak[0][head];
    UNROLL for (int other = 1; other < WARPS; other++) peak = fmaxf(peak, shared.peak[other][head]);
    float total = 1e-30f;  // A split may have no keys.
    float result = 0;
    UNROLL for (int other = 0; other < WARPS; other++) {
      float weight = fast_exp2(shared.peak[other][head] - peak);
      total += weight * shared.total[other][head];
      result += weight * shared.result[other][head][threadIdx.x];
    }
    i64 place = ((row * KV_HEADS + kv_head) * GROUP + head) * splits + split;
    if (splits == 1) {
      out[place * DIM + threadIdx.x] = (unsigned short)round_pair(result / total, 0);
    } else {
      parts[place * DIM + threadIdx.x] = result / total;
      if (threadIdx.x == 0) sums[place] = peak + log2f(total);
    }
  }
}
