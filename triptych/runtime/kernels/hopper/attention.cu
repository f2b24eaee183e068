// Attention with the methods of the FlashAttention-3 paper. program.py defines the constants and the wgmma functions.
//
// A thread block stays on its multiprocessor, and works through tasks. A task is one span of queries with one KV head.
// A span is four i64: its first row in `queries`, its number of tokens, and then
//   - if PAGED, its first token's index in the sequence, and where its block table starts. Attention is causal.
//   - otherwise, its sequence's number of keys, at least KEYS, and the first of them. There is no mask.
// Any empty spans come last.
//
// In the first warpgroup, three warps copy queries, keys and values to shared memory. Each other warpgroup is a
// consumer, and has 64 of the task's rows. A row is one token's query for one head.

constexpr int ROWS = 64 * CONSUMERS;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
// A tile's first 64 columns are one matrix, and any others are a second one that is REST wide.
constexpr int MAIN = 64;
// A row's peak is raised only for a score that is this much higher, in base 2. Most tiles then rescale nothing.
constexpr float PEAK_SLACK = 8;

struct TensorMaps {
  TensorMap main;
  TensorMap rest;
};

// A ring of DEPTH tiles in shared memory. Each has a barrier for "full" and one for "empty". The producer and each
// consumer keep their own count of tiles. DATA and BARRIERS are offsets from `base`.
template <int TILE_ROWS, int DEPTH, int DATA, int BARRIERS> struct Ring {
  static constexpr int ROW_BYTES = 2 * (MAIN + REST);
  static constexpr int END = DATA + DEPTH * TILE_ROWS * ROW_BYTES;
  u32 base;
  u32 count = 0;

  INLINE u32 main() { return base + DATA + count % DEPTH * TILE_ROWS * ROW_BYTES; }
  INLINE u32 rest() { return main() + TILE_ROWS * 2 * MAIN; }
  INLINE u32 full() { return base + BARRIERS + count % DEPTH * 16; }
  INLINE u32 empty() { return full() + 8; }

  INLINE void init() {
    for (int slot = 0; slot < DEPTH; slot++) {
      mbarrier_init(base + BARRIERS + slot * 16, 1);
      mbarrier_init(base + BARRIERS + slot * 16 + 8, CONSUMER_WARPS);
    }
  }

  INLINE void begin_write(int rows) {
    mbarrier_wait(empty(), (count / DEPTH & 1) ^ 1);
    mbarrier_expect(full(), rows * ROW_BYTES);
  }
  INLINE void write(int row, const TensorMaps& maps, int token, int head) {
    tma_load(main() + row * 2 * MAIN, maps.main, token, head, 0, full());
    if (REST) tma_load(rest() + row * 2 * REST, maps.rest, token, head, MAIN, full());
  }
  INLINE void end_write() { count++; }

  INLINE void begin_read() { mbarrier_wait(full(), count / DEPTH & 1); }
  INLINE void end_read() {
    mbarrier_arrive(empty());
    count++;
  }
};

// Swizzled tiles must be aligned to 1,024 bytes, so the barriers get that many.
typedef Ring<ROWS, QUERY_STAGES, 1024, 0> QueryRing;
typedef Ring<KEYS, KV_STAGES, QueryRing::END, 256> KeyRing;
typedef Ring<KEYS, KV_STAGES, KeyRing::END, 512> ValueRing;
// Results pass through shared memory, to leave in pieces of 16 bytes. The padding avoids bank conflicts.
constexpr int RESULT_PITCH = 2 * DIM + (DIM % 16 ? 0 : 16);
static_assert(ValueRing::END + ROWS * RESULT_PITCH <= SHARED_BYTES);

struct Task {
  int kv_head;
  int first_row;
  int num_tokens;
  int num_keys;
  int source;  // This is the span's last number.
  int num_tiles;
};

// Paged spans come longest first. Blocks take them in an order that reverses in each round, which evens their loads.
// Unpaged tasks go head by head, so that the blocks share keys in the L2 cache.
template <typename Function> INLINE void for_each_task(const i64* spans, int num_spans, Function run) {
  for (int first = 0, reversed = 0; first < num_spans * KV_HEADS; first += gridDim.x, reversed ^= 1) {
    int index = first + (reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= num_spans * KV_HEADS) return;
    // Only the low half of each i64 is read.
    const int* span = (const int*)(spans + 4 * (PAGED ? index / KV_HEADS : index % num_spans));
    Task task;
    task.kv_head = PAGED ? index % KV_HEADS : index / num_spans;
    task.first_row = __ldg(span);
    task.num_tokens = __ldg(span + 2);
    task.num_keys = __ldg(span + 4) + (PAGED ? task.num_tokens : 0);
    task.source = __ldg(span + 6);
    task.num_tiles = (task.num_keys + KEYS - 1) / KEYS;
    if (!task.num_tokens) return;
    run(task);
  }
}

// Counts the spans that are not empty. Head by head, empty ones would lie among the tasks, and make the loads uneven.
INLINE int count_spans(const i64* spans, int num_spans) {
  int count = 0;
  for (int first = 0; first < num_spans; first += blockDim.x) {
    int index = first + threadIdx.x;
    count += __syncthreads_count(index < num_spans && __ldg(spans + 4 * index + 1));
  }
  return __shfl_sync(WHOLE_WARP, count, 0);  // This keeps it in a uniform register.
}

// A masked key's values must be finite, so none is read from another sequence. Past a block table's end, block 0 is
// read. An unpaged sequence's first tile is its ragged one, and overlaps the second.
template <typename AnyRing>
INLINE void load_tiles(AnyRing& ring, const TensorMaps& maps, const Task& task, const i64* block_tables) {
  constexpr int BOXES = KEYS / BOX_KEYS;
  for (int tile = 0; tile < task.num_tiles; tile++) {
    // Each lane finds where one box starts.
    int token;
    if (PAGED) {
      int block = tile * BOXES + threadIdx.x % 32 % BOXES;
      token = block * BOX_KEYS < task.num_keys ? (int)__ldg(block_tables + task.source + block) * BOX_KEYS : 0;
    } else {
      token = task.source + (tile ? task.num_keys - (task.num_tiles - tile) * KEYS : 0);
    }
    ring.begin_write(KEYS);
    UNROLL for (int box = 0; box < BOXES; box++) {
      ring.write(box * BOX_KEYS, maps, __shfl_sync(WHOLE_WARP, token, box), task.kv_head);
    }
    ring.end_write();
  }
}

// One thread's part of a task. Its warp has 16 rows from `warp_row` on, and the thread has two of them: lane / 4, and
// the row eight further down. Element i of `scores` or `result` belongs to its row i / 2 % 2, and to the column
// i / 4 * 8 + lane % 4 * 2 + i % 2.
struct Rows {
  const Task& task;
  int warp_row;
  int lane;
  float scores[KEYS / 2];
  u32 weights[KEYS / 4];
  float result[DIM / 2] = {};
  float peak[2] = {-1e30f, -1e30f};
  float total[2] = {};
  float decay[2];

  INLINE Rows(const Task& task, int warp_row, int lane) : task(task), warp_row(warp_row), lane(lane) {}

  INLINE void start_scores(QueryRing& queries, KeyRing& keys) {
    int first_row = warp_row / 64 * 64;
    wgmma_fence();
    UNROLL for (int column = 0; column < DIM; column += 16) {
      int width = column < MAIN ? MAIN : REST;
      u64 a = matrix_descriptor((column < MAIN ? queries.main() : queries.rest()) + first_row * 2 * width, width);
      u64 b = matrix_descriptor(column < MAIN ? keys.main() : keys.rest(), width);
      wgmma_scores(scores, advance(a, column % MAIN * 2), advance(b, column % MAIN * 2), column > 0);
    }
    wgmma_commit();
  }

  INLINE void start_result(ValueRing& values) {
    hold_registers(result);
    hold_registers(weights);
    wgmma_fence();
    UNROLL for (int key = 0; key < KEYS; key += 16) {
      u64 main = matrix_descriptor(values.main(), MAIN, KEYS * 2 * MAIN);
      wgmma_result(result, weights + key / 4, advance(main, key * 2 * MAIN));
#if HAS_NARROW_REST
      u64 rest = matrix_descriptor(values.rest(), REST);
      wgmma_rest(result + MAIN / 2, weights + key / 4, advance(rest, key * 2 * REST));
#endif
    }
    wgmma_commit();
  }

  INLINE void finish_result() {
    wgmma_wait<0>();
    hold_registers(result);
    hold_registers(weights);
  }

  INLINE void mask(int tile) {
    int first_index = task.num_keys - task.num_tokens;
    bool needs_mask = PAGED ? (tile + 1) * KEYS > first_index + 1 : tile == 0 && task.num_keys % KEYS;
    if (!needs_mask) return;
    UNROLL for (int row = 0; row < 2; row++) {
      int token = (warp_row + lane / 4 + 8 * row) / GROUP;
      int num_visible = PAGED ? first_index + token + 1 - tile * KEYS : task.num_keys % KEYS;
      int limit = num_visible - lane % 4 * 2;
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        if (i / 2 * 8 + i % 2 >= limit) scores[i / 2 * 4 + 2 * row + i % 2] = __int_as_float(0xff800000);  // -inf
      }
    }
  }

  // Turns the tile's scores into weights, in place. `decay` is then the factor for the result of the tiles before.
  INLINE void softmax(int tile, float scale) {
    hold_registers(scores);
    mask(tile);
    UNROLL for (int row = 0; row < 2; row++) {
      float even = scores[2 * row];
      float odd = scores[2 * row + 1];
      UNROLL for (int i = 4; i < KEYS / 2; i += 4) {
        even = fmaxf(even, scores[i + 2 * row]);
        odd = fmaxf(odd, scores[i + 2 * row + 1]);
      }
      float highest = fmaxf(even, odd);
      highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, 2)) * scale;
      float new_peak = highest > peak[row] + PEAK_SLACK ? highest : peak[row];
      decay[row] = fast_exp2(peak[row] - new_peak);
      peak[row] = new_peak;
      total[row] *= decay[row];
    }
    UNROLL for (int i = 0; i < KEYS / 2; i++) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
    }
    hold_registers(scores);
  }

  INLINE void round_weights() {
    UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i] = round_pair(scores[2 * i], scores[2 * i + 1]);
  }

  INLINE void rescale_result() {
    if (!__any_sync(WHOLE_WARP, decay[0] != 1 || decay[1] != 1)) return;
    UNROLL for (int i = 0; i < DIM / 2; i++) result[i] *= decay[i / 2 % 2];
  }

  // `staging` is this warp's own shared memory.
  INLINE void store(unsigned short* out, unsigned char* staging) {
    float inverse[2];
    UNROLL for (int row = 0; row < 2; row++) {
      float sum = total[row] + __shfl_xor_sync(WHOLE_WARP, total[row], 1);
      inverse[row] = __fdividef(1, sum + __shfl_xor_sync(WHOLE_WARP, sum, 2));
    }
    __syncwarp();
    UNROLL for (int i = 0; i < DIM / 4; i++) {
      u32* pair = (u32*)(staging + (lane / 4 + i % 2 * 8) * RESULT_PITCH + i / 2 * 16 + lane % 4 * 4);
      *pair = round_pair(result[2 * i] * inverse[i % 2], result[2 * i + 1] * inverse[i % 2]);
    }
    __syncwarp();
    constexpr int PIECES_A_ROW = DIM / 8;
    UNROLL for (int first = 0; first < 16 * PIECES_A_ROW; first += 32) {
      int row = (first + lane) / PIECES_A_ROW;
      int column = (first + lane) % PIECES_A_ROW * 8;
      int token = (warp_row + row) / GROUP;
      int head = task.kv_head * GROUP + (warp_row + row) % GROUP;
      if (row < 16 && token < task.num_tokens) {
        i64 offset = ((i64)(task.first_row + token) * (KV_HEADS * GROUP) + head) * DIM + column;
        *(uint4*)(out + offset) = *(uint4*)(staging + row * RESULT_PITCH + 2 * column);
      }
    }
  }
};

// Three consumers take turns at issuing matmuls, so that each one's softmax runs during the others' matmuls.
// Two fall into that order by themselves.
INLINE void wait_for_turn(int consumer) {
  if (CONSUMERS == 3) named_barrier_wait(1 + consumer);
}
INLINE void pass_turn(int consumer) {
  if (CONSUMERS == 3) named_barrier_arrive(consumer == 2 ? 1 : consumer + 2);
}

// The rest of a sequence's last block holds what its last owner left, which may be NaN. Each consumer zeroes it.
INLINE void zero_stale_values(ValueRing& values, const Task& task, int consumer) {
  int used = task.num_keys % BOX_KEYS;
  if (!PAGED || !used) return;
  // Eight threads take a row. Swizzling only moves values within their row.
  int row = threadIdx.x % 128 / 8;
  int piece = threadIdx.x % 8;
  if (row >= used) {
    row += task.num_keys % KEYS - used;
    zero_16_bytes(values.main() + row * 2 * MAIN + 16 * piece);
    if (16 * piece < 2 * REST) zero_16_bytes(values.rest() + row * 2 * REST + 16 * piece);
  }
  publish_to_wgmma(4 + consumer);
}
static_assert(!PAGED || BOX_KEYS == 16);

// Each round issues one tile's scores together with the previous tile's product of weights and values.
INLINE void attend_rows(Rows& rows, QueryRing& queries, KeyRing& keys, ValueRing& values, float scale) {
  int consumer = rows.warp_row / 64;
  queries.begin_read();
  keys.begin_read();
  rows.start_scores(queries, keys);
  wgmma_wait<0>();
  keys.end_read();
  rows.softmax(0, scale);
  rows.round_weights();
  for (int tile = 1; tile < rows.task.num_tiles; tile++) {
    keys.begin_read();
    wait_for_turn(consumer);
    rows.start_scores(queries, keys);
    values.begin_read();
    rows.start_result(values);
    pass_turn(consumer);
    wgmma_wait<1>();
    keys.end_read();
    rows.softmax(tile, scale);
    rows.finish_result();
    values.end_read();
    rows.round_weights();
    rows.rescale_result();
  }
  queries.end_read();
  values.begin_read();
  zero_stale_values(values, rows.task, consumer);
  rows.start_result(values);
  rows.finish_result();
  values.end_read();
}

// `out` is [tokens, KV_HEADS * GROUP, DIM]. `scale` turns a dot product into a score in base 2.
extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) hopper_attention(
    const __grid_constant__ TensorMaps query_maps, const __grid_constant__ TensorMaps key_maps,
    const __grid_constant__ TensorMaps value_maps, const i64* spans, const i64* block_tables, unsigned short* out,
    int num_spans, float scale) {
  extern __shared__ __align__(1024) unsigned char shared[];
  u32 base = (u32)__cvta_generic_to_shared(shared);
  QueryRing queries{base};
  KeyRing keys{base};
  ValueRing values{base};
  if (threadIdx.x == 0) {
    queries.init();
    keys.init();
    values.init();
    mbarrier_init_fence();
  }
  __syncthreads();
  if (!PAGED) num_spans = count_spans(spans, num_spans);
  // The shuffle tells the compiler that all threads of a warp have the same value.
  int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp < 4) {
    lower_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0) {
      for_each_task(spans, num_spans, [&](const Task& task) {
        queries.begin_write(ROWS / GROUP * GROUP);
        queries.write(0, query_maps, task.first_row, task.kv_head * GROUP);
        queries.end_write();
      });
    } else if (warp == 1) {
      for_each_task(spans, num_spans, [&](const Task& task) { load_tiles(keys, key_maps, task, block_tables); });
    } else if (warp == 2) {
      for_each_task(spans, num_spans, [&](const Task& task) { load_tiles(values, value_maps, task, block_tables); });
    }
  } else {
    raise_registers<CONSUMERS == 2 ? 232 : 160>();
    int warp_row = (warp - 4) * 16;
    // The last consumer gives the first its first turn.
    if (warp_row / 64 == CONSUMERS - 1) pass_turn(CONSUMERS - 1);
    for_each_task(spans, num_spans, [&](const Task& task) {
      Rows rows(task, warp_row, threadIdx.x % 32);
      attend_rows(rows, queries, keys, values, scale);
      rows.store(out, shared + ValueRing::END + warp_row * RESULT_PITCH);
    });
  }
}
