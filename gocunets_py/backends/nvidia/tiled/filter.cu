// A block's part of the filter: its way into shared memory, and its products with the patch.
// A warp has WARP_M times 16 strips by WARP_N octets, in each of WARP_G groups.
//
// The data gradient is the same with the filter mirrored and its channel axes exchanged. Where the convolution has a
// stride, each pixel of a tile stands for a cell of the result in each of the Phases, which are further columns.
constexpr unsigned COLUMNS = WARPS_N * WARP_N, OUT_SLICE = COLUMNS / Phases::COUNT;
// The filter is matrices of 8 by 8, each in one piece. ALONG them the weights are contiguous, and the banks differ.
constexpr unsigned ALONG = MIRRORED ? COLUMNS : 2 * PAIRS * DOWN, ACROSS = MIRRORED ? 2 * PAIRS * DOWN : COLUMNS, LINE = 8 * ACROSS + 1;
constexpr unsigned NEXT_COLUMN = MIRRORED ? LINE : 8, NEXT_DEEP = MIRRORED ? 8 : LINE, NEXT_GROUP = ALONG * LINE;

// An octet of the weights of each of eight channels along their first axis, at one tap.
DEVICE void fetch_matrix(Octet* to, const Element* weights, unsigned channels, unsigned tap, unsigned octet, bool real) {
  constexpr unsigned EACH_TAP = NARROW < 8 ? NARROW : 8 * (MIRRORED ? OUT : IN);
  const Element* from = weights + (real ? (8 * channels * Kernel::COUNT + tap) * EACH_TAP + 8 * octet : 0);
  if constexpr (NARROW == 8) {
    EACH(row, 8) start_copy<true>(to + row, (const Octet*)(from + row * Kernel::COUNT * EACH_TAP), real);
  } else {
    Octet diagonal[8] = {};
    if (real) EACH(row, 8) EACH(l, NARROW) {
      const unsigned at = row / NARROW * NARROW + l;
      diagonal[row].at[at / 2] |= unsigned(from[row * Kernel::COUNT * EACH_TAP + l].bits) << at % 2 * 16;
    }
    EACH(row, 8) to[row] = diagonal[row];
  }
}

DEVICE void fetch_filter(Octet* filter, const Element* weights, unsigned first_group, unsigned first_in, unsigned first_out) {
  sweep<GROUP_SLICE * ACROSS * ALONG, THREADS, 1>(opaque(threadIdx.x), [&](unsigned i) INLINE {
    const unsigned along = i % ALONG, across = i / ALONG % ACROSS, my_group = i / (ALONG * ACROSS), group = first_group + my_group;
    const unsigned deep = MIRRORED ? across : along, depth = deep % (2 * PAIRS), column = MIRRORED ? along : across;
    const Point met = tap_at(deep / (2 * PAIRS), depth);
    const unsigned in = first_in + depth % IN_SLICE, out = first_out + column % OUT_SLICE;
    const bool real = group < GROUPS && depth < DEPTH && in < IN && out < OUT;
    Octet* to = filter + my_group * NEXT_GROUP + along * LINE + 8 * across;
    if constexpr (MIRRORED) {
      const Point reach = Phases::point(column / OUT_SLICE) + Shift::size() - met * Dilation::size() * Phases::size();
      const Point tap = reach / KernelDilation::size();
      const bool meets = Kernel::holds(tap) && Unit::holds(reach % KernelDilation::size());
      fetch_matrix(to, weights, group * IN + in, Kernel::place(tap), out, real && meets);
    } else {
      fetch_matrix(to, weights, group * OUT + out, Kernel::place(met), in, real);
    }
  });
}

using Sums = float[WARP_G][WARP_M][STRIP][WARP_N][4];

// A warp's windows, and its columns of the filter.
struct Factors {
  const Octet *windows[WARP_M], *filter;

  DEVICE Octet rows(unsigned pair, unsigned g, unsigned m, unsigned row) const {
    const int second = threadIdx.x % 32 / 16 * (in_window(2 * pair + 1) - in_window(2 * pair));
    return load_matrices<4, false>(windows[m] + second, g * IN_SLICE + row * PATCH_ROW + in_window(2 * pair));
  }
  static constexpr unsigned columns(unsigned pair, unsigned g, unsigned down) { return g * NEXT_GROUP + 2 * (down * PAIRS + pair) * NEXT_DEEP; }

  DEVICE void multiply_alone(Sums& sums) const {
    const Octet* mine = filter + (threadIdx.x / 8 % 2 * NEXT_DEEP + threadIdx.x % 8);
    EACH(pair, PAIRS) EACH(g, WARP_G) {
      Vector<unsigned, 2> b[DOWN][WARP_N];
      EACH(down, DOWN) EACH(n, WARP_N) b[down][n] = load_matrices<2, MIRRORED>(mine, columns(pair, g, down) + n * NEXT_COLUMN);
      EACH(m, WARP_M) EACH(row, STRIP_ROWS) {
        const Octet a = rows(pair, g, m, row);
        EACH(down, DOWN) if (pixel_meeting(row, down) < STRIP)
          EACH(n, WARP_N) multiply(sums[g][m][pixel_meeting(row, down)][n], a, b[down][n]);
      }
    }
  }

  // Starting a batch of products takes as long as starting one.
  DEVICE void multiply_together(Sums& sums) const {
    using Steps = Grid<PAIRS, WARP_G, WARP_M, STRIP_ROWS>;
    constexpr unsigned BATCH = 3;
    EACH(batch, up(Steps::COUNT, BATCH)) {
      Octet a[BATCH];
      EACH(k, BATCH) if (const auto [pair, g, m, row] = Steps::point(batch * BATCH + k); batch * BATCH + k < Steps::COUNT)
        a[k] = rows(pair, g, m, row);
      begin_products();
      EACH(k, BATCH) if (const auto [pair, g, m, row] = Steps::point(batch * BATCH + k); batch * BATCH + k < Steps::COUNT)
        EACH(down, DOWN) if (pixel_meeting(row, down) < STRIP)
          start_product<NEXT_DEEP, NEXT_COLUMN, MIRRORED>(sums[g][m][pixel_meeting(row, down)][0], a[k], filter, columns(pair, g, down));
      await_products_but<1>();
    }
    await_sums<sizeof(Sums) / 4>(sums[0][0][0][0]);
  }
};
