// PTX instructions for this folder's kernels. NVRTC comes without CUDA's headers, so each is written out here.
// An address in shared memory is a u32.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// A whole warp calls the function, and one of its threads runs the instruction.
#define BY_ONE_THREAD(instruction) "{.reg .pred elected; elect.sync _|elected, 0xffffffff; @elected " instruction "}"

constexpr u32 WHOLE_WARP = 0xffffffff;

// CUDA's CUtensorMap, which describes a tensor to the copy engine (TMA).
struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Waits until the barrier's phase of this parity is complete.
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra WAIT;}"
               ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void mbarrier_arrive(u32 barrier) {
  asm volatile(BY_ONE_THREAD("mbarrier.arrive.shared::cta.b64 _, [%0];") ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until copies have delivered this many bytes.
INLINE void mbarrier_expect(u32 barrier, int bytes) {
  asm volatile(BY_ONE_THREAD("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;")
               ::"r"(barrier), "r"(bytes) : "memory");
}

// Starts copying one box of a [tokens, heads, dim] tensor to shared memory. What lies outside the tensor reads as zero.
INLINE void tma_load(u32 target, const TensorMap& map, int token, int head, int column, u32 barrier) {
  asm volatile(BY_ONE_THREAD("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                             " [%0], [%1, {%2, %3, %4}], [%5];")
               ::"r"(target), "l"(&map), "r"(column), "r"(head), "r"(token), "r"(barrier) : "memory");
}

// Each of these named barriers joins two warpgroups. One of them waits, and the other only arrives.
INLINE void named_barrier_wait(int id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
INLINE void named_barrier_arrive(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

// Lets wgmma see what the threads of this warpgroup have written to shared memory. `id` is its own named barrier.
INLINE void publish_to_wgmma(int id) {
  asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(id) : "memory");
}

INLINE void zero_16_bytes(u32 address) {
  asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" ::"r"(address) : "memory");
}

template <int COUNT> INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// wgmma's descriptor of a matrix in shared memory, whose rows have 16, 32 or 64 values and are swizzled as TMA writes
// them. Where a matrix of values has further columns, they begin `next_columns` bytes later.
INLINE u64 matrix_descriptor(u32 address, int columns, int next_columns = 16) {
  u64 swizzle = columns == 64 ? 1 : columns == 32 ? 2 : 3;
  u64 eight_rows = 8 * 2 * columns;
  return ((address >> 4) + (next_columns >> 4 << 16)) | (eight_rows >> 4 << 32) | (swizzle << 62);
}

// Moves a descriptor's address on.
INLINE u64 advance(u64 descriptor, int bytes) { return descriptor + (bytes >> 4); }

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than PENDING of the committed groups are still running.
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler takes a wgmma to be finished once it is issued. This keeps other uses of its registers on their side
// of a fence or a wait.
template <int N> INLINE void hold_registers(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}
template <int N> INLINE void hold_registers(u32 (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory");
}

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Rounds two values to DTYPE, in one register.
INLINE u32 round_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn." DTYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}
