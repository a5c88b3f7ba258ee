// Depth by output channels, summed over the pixels of a block's tiles. Each split leaves its sums in float32.
// A warp has WARP_M pairs by WARP_N octets of one group. A team's warps cover the block's slice, and teams share the pixels.
constexpr unsigned TEAM = WARPS_G * WARPS_M * WARPS_N, TEAMS = WARPS / TEAM, STEPS = up(Strips::COUNT, 16 * TEAMS);
constexpr unsigned OUT_SLICE = WARPS_N * WARP_N, OUT_SLICES = up(OUT, OUT_SLICE);
constexpr unsigned SLICES = up(GROUPS, GROUP_SLICE) * OUT_SLICES * IN_SLICES, DEEP = WARPS_M * WARP_M * 16, LINE = DOWN * DEEP + 4;
using UpstreamBox = Box<Output, OutputEdges, OUT, OUT_SLICE, Tile, Unit, Tile::COUNT + 1>;  // and zeros, for strips past the end
static_assert(WARP_G == 1 && WARPS_M * WARP_M >= PAIRS && TEAMS * GROUP_SLICE * OUT_SLICE * 8 * LINE * 4 <= SHARED_BYTES);
static_assert(GROUP_SLICE == 1 || (IN_SLICES == 1 && OUT_SLICE == OUT));

template <class First, class Second>
DEVICE void convolve(unsigned block, Octet* memory, First first, Second second, float* partial_sums) {
  Operand<PatchBox, First, ROUNDS> in{first, memory};
  Operand<UpstreamBox, Second, ROUNDS> upstream{second, memory + in.SIZE};
  static_assert((decltype(in)::SIZE + decltype(upstream)::SIZE) * 16 <= SHARED_BYTES);

  const unsigned slice = block % SLICES, split = block / SLICES, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned first_in = slice % IN_SLICES * IN_SLICE, first_out = slice / IN_SLICES % OUT_SLICES * OUT_SLICE;
  const unsigned first_group = slice / (IN_SLICES * OUT_SLICES) * GROUP_SLICE, team = warp / TEAM;
  const unsigned my_pair = warp % WARPS_M * WARP_M, my_group = warp / (WARPS_M * WARPS_N) % WARPS_G;
  const unsigned my_column = my_group * OUT_SLICE + warp / WARPS_M % WARPS_N * WARP_N;

  auto patch = [&](unsigned tile) INLINE { return patch_under(tile, first_group, first_in, false); };
  auto pixels = [&](unsigned tile) INLINE { return UpstreamBox{Tiles::point(tile) * Tile::size(), first_group, first_out}; };
  auto fetch = [&](unsigned tile, unsigned round) INLINE {
    in.fetch(patch(tile), round);
    upstream.fetch(pixels(tile), round);
    end_group_of_copies();
  };

  unsigned offsets[WARP_M];
  EACH(m, WARP_M) offsets[m] = my_group * IN_SLICE + in_window(2 * (my_pair + m) + lane / 8 % 2);
  float sums[DOWN][WARP_M][WARP_N][4] = {};
  fetch(split, 0);
#pragma unroll 1
  for (unsigned round = 0, tile = split; round < ROUNDS && tile < Tiles::COUNT; round++, tile += SPLITS) {
    in.template make<0>(patch(tile));
    upstream.template make<0>(pixels(tile));
    if (ROUNDS > 1 && tile + SPLITS < Tiles::COUNT) fetch(tile + SPLITS, round + 1);
    __syncthreads();
#pragma unroll(STRIP > 1 ? 1 : 2)
    for (unsigned step = 0; step < STEPS; step++) {
      const unsigned first_strip = opaque((step * TEAMS + team) * 16), strip = first_strip + lane % 16;
      const unsigned top = STRIP == 1 ? strip : Tile::place(top_of(strip));
      const Octet* cells = in.cells(round) + window(first_strip + lane / 16 * 8 + lane % 8);
      Vector<unsigned, 2> b[STRIP][WARP_N];
      EACH(s, STRIP) EACH(n, WARP_N) {
        const unsigned pixel = strip < Strips::COUNT ? top + s * Tile::size().x : Tile::COUNT;
        b[s][n] = load_matrices<2, true>(upstream.cells(round) + (pixel * UpstreamBox::PITCH + my_column), n);
      }
      EACH(row, STRIP_ROWS) EACH(m, WARP_M) {
        const Octet a = load_matrices<4, true>(cells + offsets[m], row * PATCH_ROW);
        EACH(down, DOWN) if (pixel_meeting(row, down) < STRIP)
          EACH(n, WARP_N) multiply(sums[down][m][n], a, b[pixel_meeting(row, down)][n]);
      }
    }
    __syncthreads();
  }

  constexpr unsigned CHANNELS = GROUP_SLICE * OUT_SLICE * 8, RUN = NARROW < 4 ? NARROW : 4, RUNS = NARROW / RUN;
  using Run = Vector<float, RUN>;
  float* teams = reinterpret_cast<float*>(memory);
  EACH(down, DOWN) EACH(m, WARP_M) EACH(n, WARP_N) EACH(i, 4) {
    const unsigned line = team * CHANNELS + (my_column + n) * 8 + lane % 4 * 2 + i % 2;
    teams[line * LINE + down * DEEP + (my_pair + m) * 16 + i / 2 * 8 + lane / 4] = sums[down][m][n][i];
  }
  __syncthreads();
  sweep<CHANNELS * DOWN * DEPTH * RUNS, THREADS, 2>(threadIdx.x, [&](unsigned i) INLINE {
    const unsigned line = i / (DOWN * DEPTH * RUNS), down = i / (DEPTH * RUNS) % DOWN, depth = i / RUNS % DEPTH;
    const unsigned tap = Taps::place(tap_at(down, depth)), octet = first_in + depth % IN_SLICE;
    const unsigned channel = (first_group * OUT + first_out) * 8 + line, diagonal = line % 8 / NARROW * NARROW;
    Run total = {};
    EACH(t, TEAMS) {
      const Run part = *reinterpret_cast<Run*>(teams + (t * CHANNELS + line) * LINE + down * DEEP + depth * 8 + diagonal + i % RUNS * RUN);
      EACH(l, RUN) total.at[l] += part.at[l];
    }
    if (channel < minimum(first_group + GROUP_SLICE, GROUPS) * OUT * 8 && octet < IN)
      reinterpret_cast<Run*>(partial_sums)[(((split * GROUPS * OUT * 8 + channel) * Taps::COUNT + tap) * IN + octet) * RUNS + i % RUNS] = total;
  });
}
