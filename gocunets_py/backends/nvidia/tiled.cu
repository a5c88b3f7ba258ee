// 2-d convolutions of few channels on tensor cores. tiled.py puts the problem and the tiling before this, as constants.
//
// A block copies the input under its tile of output pixels to shared memory once, and every tap reads it from there.
// Everything is counted in octets: eight 16-bit channels, which is one row of a matrix load. Rows in shared memory are
// an odd number of octets apart, so that eight neighbours lie in different banks.
using Octet = Vector<unsigned, 4>;

#ifdef __CUDA_ARCH__  // the tests have their own, to run the rest on a CPU
#define BLOCK_MEMORY(name) extern __shared__ Octet name[]

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

DEVICE void start_copy(Octet* to, const Octet* from, bool else_zeros) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(else_zeros * 16) : "memory");
}
DEVICE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST> DEVICE void await_all_groups_but() { asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory"); }

// Four 8x8 matrices, of which each lane names one row.
#define LOAD_MATRICES(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3]) : "r"(shared_address(row)) : "memory")
template <bool TRANSPOSED> DEVICE Octet load_matrices(const Octet* row) {
  Octet m;
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans"); else LOAD_MATRICES("");
  return m;
}

DEVICE void multiply_16x16x8(float* sums, Octet a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

DEVICE unsigned round_pair(float first, float second) {
  unsigned pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
DEVICE void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }
#endif

DEVICE void multiply(float (&sums)[8], Octet a, Octet b) {
  multiply_16x16x8(sums, a, b.at[0], b.at[1]);
  multiply_16x16x8(sums + 4, a, b.at[2], b.at[3]);
}

constexpr unsigned up(unsigned count, unsigned unit) { return (count + unit - 1) / unit; }
constexpr unsigned WARPS = THREADS / 32, TAPS = KERNEL_Y * KERNEL_X, PIXELS = IMAGES * ROWS * COLUMNS;
constexpr unsigned REACH_Y = (KERNEL_Y - 1) * DILATION_Y + 1, REACH_X = (KERNEL_X - 1) * DILATION_X + 1;
constexpr unsigned PATCH_Y = (ROWS - 1) * STRIDE_Y + REACH_Y, PATCH_X = (COLUMNS - 1) * STRIDE_X + REACH_X;
constexpr unsigned CELL = IN_SLICE | 1, PATCH = IMAGES * PATCH_Y * PATCH_X * CELL;
// What one output pixel meets is DEPTH octets, tap by tap. A product takes them in pairs.
constexpr unsigned DEPTH = TAPS * IN_SLICE, PAIRS = up(DEPTH, 2);

struct Tile {
  static constexpr unsigned DOWN = up(OUT_Y, ROWS), ACROSS = up(OUT_X, COLUMNS), COUNT = up(BATCH, IMAGES) * DOWN * ACROSS;
  unsigned image, row, column;

  DEVICE Tile(unsigned number)
      : image(number / (DOWN * ACROSS) * IMAGES), row(number / ACROSS % DOWN * ROWS), column(number % ACROSS * COLUMNS) {}

  // Where one of the tile's pixels lies in the output, or -1 past an edge.
  DEVICE int place(unsigned pixel) const {
    unsigned n = image + pixel / (ROWS * COLUMNS), y = row + pixel / COLUMNS % ROWS, x = column + pixel % COLUMNS;
    // Where tiles fit evenly the compiler drops the checks, and can then issue several pixels' loads together.
    bool inside = (BATCH % IMAGES == 0 && !WEIGHT_GRADIENT || n < BATCH) && (OUT_Y % ROWS == 0 || y < OUT_Y) && (OUT_X % COLUMNS == 0 || x < OUT_X);
    return pixel < PIXELS && inside ? ((n * OUT_Y + y) * OUT_X + x) & 0x7fffffff : -1;
  }

  // The input's cells are SPREAD apart, with zeros between and around them.
  DEVICE void fetch_patch(Octet* patch, const Octet* in, unsigned first_octet) const {
    sweep<IMAGES * PATCH_Y * PATCH_X * IN_SLICE, THREADS, 8>(threadIdx.x, [&](unsigned i) INLINE {
      unsigned cell = i / IN_SLICE, octet = first_octet + i % IN_SLICE, down = cell / PATCH_X % PATCH_Y, across = cell % PATCH_X;
      if (down % STRIDE_Y >= REACH_Y || across % STRIDE_X >= REACH_X) return;  // the stride steps over it
      unsigned n = image + cell / (PATCH_Y * PATCH_X), y = row * STRIDE_Y + down - TOP, x = column * STRIDE_X + across - LEFT;
      bool real = n < BATCH && octet < IN && y % SPREAD_Y == 0 && y / SPREAD_Y < IN_Y && x % SPREAD_X == 0 && x / SPREAD_X < IN_X;
      start_copy(patch + cell * CELL + i % IN_SLICE, in + (real ? ((n * IN_Y + y / SPREAD_Y) * IN_X + x / SPREAD_X) * IN + octet : 0), real);
    });
  }
};

// Where a pixel's window starts in the patch.
DEVICE unsigned window(unsigned pixel) {
  pixel = pixel < PIXELS ? pixel : 0;
  return ((pixel / (ROWS * COLUMNS) * PATCH_Y + pixel / COLUMNS % ROWS * STRIDE_Y) * PATCH_X + pixel % COLUMNS * STRIDE_X) * CELL;
}

// Where one of its DEPTH octets lies in a window. One past the end only fills a pair, and meets zeros.
constexpr unsigned in_window(unsigned depth) {
  unsigned tap = depth / IN_SLICE % TAPS;
  return (tap / KERNEL_X * DILATION_Y * PATCH_X + tap % KERNEL_X * DILATION_X) * CELL + depth % IN_SLICE;
}

#if !WEIGHT_GRADIENT
// Pixels by output channels. The data gradient is the same with the filter mirrored and its channel axes exchanged.
// A warp has WARP_M by WARP_N squares of 16 by 16, and a block's warps stand WARPS_N abreast.
constexpr unsigned OUT_SLICE = 2 * WARP_N * WARPS_N, SLICES = up(OUT, OUT_SLICE), RESULT_CELL = OUT_SLICE | 1;
constexpr unsigned LINE = (MIRRORED ? OUT_SLICE : 2 * PAIRS) | 1, LINES = MIRRORED ? 16 * PAIRS : 8 * OUT_SLICE;
constexpr unsigned ROOM = WARPS / WARPS_N * WARP_M * 16;  // for pixels
static_assert((PATCH + LINES * LINE) * 16 <= SHARED_BYTES && ROOM * RESULT_CELL * 16 <= SHARED_BYTES && ROOM >= PIXELS && IN_SLICE == IN);

DEVICE void fetch_filter(Octet* filter, const Octet* weights, unsigned first) {
  sweep<LINES * (LINE - 1), THREADS, 8>(threadIdx.x, [&](unsigned i) INLINE {
    unsigned line = i / (LINE - 1), octet = i % (LINE - 1);
    bool real = MIRRORED ? line < 8 * DEPTH && first + octet < OUT : 8 * first + line < 8 * OUT && octet < DEPTH;
    unsigned from = MIRRORED ? (line % (8 * IN) * TAPS + TAPS - 1 - line / (8 * IN)) * OUT + first + octet : (8 * first + line) * DEPTH + octet;
    start_copy(filter + line * LINE + octet, weights + (real ? from : 0), real);
  });
}

// Calls body(place in the block's memory, place in the output) for each octet that the block makes.
template <class Body> DEVICE void each_result(unsigned block, Body body) {
  const Tile tile(block / SLICES);
  sweep<PIXELS * OUT_SLICE, THREADS, 8>(threadIdx.x, [&](unsigned i) INLINE {
    int place = tile.place(i / OUT_SLICE);
    unsigned octet = block % SLICES * OUT_SLICE + i % OUT_SLICE;
    if (place >= 0 && (OUT % OUT_SLICE == 0 || octet < OUT)) body(i / OUT_SLICE * RESULT_CELL + i % OUT_SLICE, place * OUT + octet);
  });
}

// Leaves the tile's results at the start of the block's memory, a pixel every RESULT_CELL octets.
DEVICE void convolve(unsigned block, Octet* patch, const Octet* in, const Octet* weights) {
  Octet* filter = patch + PATCH;
  const Tile tile(block / SLICES);
  const unsigned first = block % SLICES * OUT_SLICE, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned first_pixel = warp / WARPS_N * WARP_M * 16, first_octet = warp % WARPS_N * WARP_N * 2, second = lane / 16;
  tile.fetch_patch(patch, in, 0);
  fetch_filter(filter, weights, first);
  end_group_of_copies();

  const Octet* windows[WARP_M];
  EACH(m, WARP_M) windows[m] = patch + window(first_pixel + m * 16 + lane % 16);
  filter += MIRRORED ? lane % 16 * LINE + first_octet + second : ((first_octet + second) * 8 + lane % 8) * LINE + lane / 8 % 2;
  float sums[WARP_M][WARP_N][8] = {};
  await_all_groups_but<0>();
  __syncthreads();

  EACH(pair, PAIRS) {
    unsigned offset = in_window(2 * pair) + second * (in_window(2 * pair + 1) - in_window(2 * pair));
    Octet b[WARP_N];
    EACH(n, WARP_N) b[n] = load_matrices<MIRRORED>(filter + (MIRRORED ? 16 * pair * LINE + 2 * n : 16 * n * LINE + 2 * pair));
    EACH(m, WARP_M) {
      Octet a = load_matrices<false>(windows[m] + int(offset));
      EACH(n, WARP_N) multiply(sums[m][n], a, b[n]);
    }
  }

  __syncthreads();
  EACH(m, WARP_M) EACH(n, WARP_N) EACH(quarter, 4) {
    unsigned pixel = first_pixel + m * 16 + quarter % 2 * 8 + lane / 4, pair = round_pair(sums[m][n][2 * quarter], sums[m][n][2 * quarter + 1]);
    patch[pixel * RESULT_CELL + first_octet + 2 * n + quarter / 2].at[lane % 4] = pair;
  }
  __syncthreads();
}

#else
// Output channels by depth, summed over the pixels of every SPLITS-th tile. Each split leaves its sums in float32.
// A warp has WARP_M by WARP_N squares. A team is WARPS_N warps, which cover the depth, and teams share the pixels.
constexpr unsigned OUT_SLICE = 2 * WARP_M, TEAMS = WARPS / WARPS_N, STEPS = up(PIXELS, 16 * TEAMS), UPSTREAM_CELL = OUT_SLICE | 1;
constexpr unsigned STAGE = PATCH + STEPS * TEAMS * 16 * UPSTREAM_CELL, ROUNDS = up(Tile::COUNT, SPLITS), STAGES = ROUNDS > 1 ? 2 : 1;
constexpr unsigned IN_SLICES = up(IN, IN_SLICE), SLICES = IN_SLICES * up(OUT, OUT_SLICE), LINE = WARPS_N * WARP_N * 16 + 8;
static_assert(STAGES * STAGE * 16 <= SHARED_BYTES && TEAMS * OUT_SLICE * 8 * LINE * 4 <= SHARED_BYTES && WARPS_N * WARP_N >= PAIRS);

DEVICE void convolve(unsigned block, Octet* stages, const Octet* in, const Octet* upstream, Octet* partial_sums) {
  const unsigned split = block / SLICES, first_in = block % IN_SLICES * IN_SLICE, first_out = block % SLICES / IN_SLICES * OUT_SLICE;
  const unsigned lane = threadIdx.x % 32, team = threadIdx.x / 32 / WARPS_N, first_pair = threadIdx.x / 32 % WARPS_N * WARP_N;

  auto fetch = [&](unsigned round) INLINE {
    const Tile tile(split + round * SPLITS);
    Octet* stage = stages + round % STAGES * STAGE;
    tile.fetch_patch(stage, in, first_in);
    sweep<STEPS * TEAMS * 16 * OUT_SLICE, THREADS, 8>(threadIdx.x, [&](unsigned i) INLINE {
      int place = tile.place(i / OUT_SLICE);
      unsigned octet = first_out + i % OUT_SLICE;
      bool real = place >= 0 && octet < OUT;
      start_copy(stage + PATCH + i / OUT_SLICE * UPSTREAM_CELL + i % OUT_SLICE, upstream + (real ? place * OUT + octet : 0), real);
    });
  };

  unsigned offsets[WARP_N];
  EACH(n, WARP_N) offsets[n] = in_window(2 * (first_pair + n) + lane / 16);
  float sums[WARP_M][WARP_N][8] = {};
#pragma unroll 1
  for (unsigned round = 0; round <= ROUNDS; round++) {
    if (round < ROUNDS) fetch(round);
    end_group_of_copies();
    if (round == 0) continue;
    await_all_groups_but<1>();
    __syncthreads();
    const Octet* stage = stages + (round - 1) % STAGES * STAGE;
#pragma unroll 4
    for (unsigned step = 0; step < STEPS; step++) {
      unsigned pixel = (step * TEAMS + team) * 16;
      const Octet* cells = stage + window(pixel + lane % 16);
      Octet a[WARP_M];
      EACH(m, WARP_M) a[m] = load_matrices<true>(stage + PATCH + (pixel + lane / 16 * 8 + lane % 8) * UPSTREAM_CELL + 2 * m + lane / 8 % 2);
      EACH(n, WARP_N) {
        Octet b = load_matrices<true>(cells + offsets[n]);
        EACH(m, WARP_M) multiply(sums[m][n], a[m], b);
      }
    }
    __syncthreads();
  }

  using Two = Vector<float, 2>;
  using Four = Vector<float, 4>;
  float* teams = reinterpret_cast<float*>(stages);
  EACH(m, WARP_M) EACH(n, WARP_N) EACH(quarter, 4) {
    unsigned channel = m * 16 + quarter % 2 * 8 + lane / 4, depth = (first_pair + n) * 16 + quarter / 2 * 8 + lane % 4 * 2;
    *reinterpret_cast<Two*>(teams + (team * OUT_SLICE * 8 + channel) * LINE + depth) = {sums[m][n][2 * quarter], sums[m][n][2 * quarter + 1]};
  }
  __syncthreads();
  sweep<OUT_SLICE * 8 * DEPTH * 2, THREADS, 2>(threadIdx.x, [&](unsigned i) INLINE {
    unsigned channel = i / (DEPTH * 2), four = i % (DEPTH * 2), tap = four / 2 / IN_SLICE, octet = first_in + four / 2 % IN_SLICE;
    Four total = {};
    EACH(t, TEAMS) {
      Four part = *reinterpret_cast<Four*>(teams + (t * OUT_SLICE * 8 + channel) * LINE + four * 4);
      EACH(l, 4) total.at[l] += part.at[l];
    }
    channel += first_out * 8;
    if (channel < OUT * 8 && octet < IN) reinterpret_cast<Four*>(partial_sums)[(((split * OUT * 8 + channel) * TAPS + tap) * IN + octet) * 2 + four % 2] = total;
  });
}
#endif
