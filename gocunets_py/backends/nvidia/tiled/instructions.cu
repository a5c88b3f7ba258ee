// The instructions that the tiled convolutions use: those of compute capability 8.0, and the warpgroups of 9.0.
// An octet is eight 16-bit channels: one copy, and one row of a matrix load.
using Octet = Vector<unsigned, 4>;

#ifdef __CUDA_ARCH__  // the tests have their own, to run the rest on a CPU
#define BLOCK_MEMORY(name) extern __shared__ __align__(1024) Octet name[]

// A constant that is added only here becomes a part of the instruction.
DEVICE unsigned shared_address(const Octet* pointer, unsigned further = 0) { return unsigned(__cvta_generic_to_shared(pointer)) + 16 * further; }

// Past the L1 cache, a copy runs at a half or a quarter of its speed unless sectors land whole. Through it, fewer can be under way.
template <bool THROUGH_CACHE = false> DEVICE void start_copy(Octet* to, const Octet* from, bool wanted) {
#define COPY(how) \
  asm volatile("cp.async." how ".shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted * 16) : "memory")
  if constexpr (THROUGH_CACHE) COPY("ca");
  else COPY("cg");
}
DEVICE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST> DEVICE void await_all_groups_but() { asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory"); }

// Four 8x8 matrices, or two. Each lane names one row.
#define LOAD_FOUR(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3]) : "r"(shared_address(row, further)) : "memory")
#define LOAD_TWO(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" how ".shared.b16 {%0, %1}, [%2];" : "=r"(m.at[0]), "=r"(m.at[1]) : "r"(shared_address(row, further)) : "memory")
template <int COUNT, bool TRANSPOSED> DEVICE Vector<unsigned, COUNT> load_matrices(const Octet* row, unsigned further) {
  Vector<unsigned, COUNT> m;
  if constexpr (COUNT == 4 && TRANSPOSED) LOAD_FOUR(".trans");
  else if constexpr (COUNT == 4) LOAD_FOUR("");
  else if constexpr (TRANSPOSED) LOAD_TWO(".trans");
  else LOAD_TWO("");
  return m;
}

DEVICE void multiply(float* sums, Octet a, Vector<unsigned, 2> b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]));
}

// Four warps multiply their rows by one matrix in shared memory, while they go on. kernel.py spells out its width.
DEVICE void show_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
template <unsigned WIDE, unsigned BAND, bool TRANSPOSED> DEVICE void start_product(float* sums, Octet a, const Octet* b, unsigned further) {
  constexpr bool STRIDES_BANDS = TRANSPOSED && WIDE == 1;
  constexpr unsigned LEADING = STRIDES_BANDS ? 8 : BAND, STRIDE = STRIDES_BANDS ? BAND : 8 * WIDE;
  constexpr unsigned long long SWIZZLE = WIDE == 8 ? 1 : WIDE == 4 ? 2 : WIDE == 2 ? 3 : 0;
  const unsigned long long matrix = (SWIZZLE << 30 | STRIDE) << 32 | shared_address(b) / 16 + (further + (LEADING << 16));
  asm volatile("wgmma.mma_async.sync.aligned.m64n" WIDTH "k16.f32." ELEMENT "." ELEMENT " " OPERANDS ";"
               : ALL_OF(sums) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(matrix), "n"(int(TRANSPOSED)));
}
template <int LATEST> DEVICE void await_products_but() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(LATEST) : "memory");
}
template <int COUNT> DEVICE void await_sums(float* sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  EACH(i, COUNT) asm volatile("" : "+f"(sums[i]) : : "memory");
}

DEVICE unsigned round_pair(float first, float second) {
  unsigned pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Hides that a number is the same on each trip. All that follows from it would otherwise be held in registers.
DEVICE unsigned opaque(unsigned number) {
  asm volatile("" : "+r"(number));
  return number;
}
#endif
