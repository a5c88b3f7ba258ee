// A block's part of the filter: its way into shared memory, and its products with the patch.
// A warp has WARP_M times 16 strips by WARP_N octets, in each of WARP_G groups.
//
// The data gradient is the same with the filter mirrored and its channel axes exchanged. Where the convolution has a
// stride, each pixel of a tile stands for a cell of the result in each of the Phases, which are further columns.
constexpr unsigned COLUMNS = WARPS_N * WARP_N, OUT_SLICE = COLUMNS / Phases::COUNT;
// The weights are contiguous ALONG lines of the filter. Those are cut into bands, so many octets WIDE, whose lines
// are swizzled as warpgroups expect. So eight lines lie in different banks, and a copy's sectors land whole.
constexpr unsigned ALONG = MIRRORED ? COLUMNS : 2 * PAIRS * DOWN, ACROSS = MIRRORED ? 2 * PAIRS * DOWN : COLUMNS;
constexpr unsigned BAND = 8 * ACROSS * WIDE + (WIDE == 1), NEXT_GROUP = ALONG / WIDE * BAND;

constexpr unsigned matrix_at(unsigned along, unsigned across) { return along / WIDE * BAND + 8 * across * WIDE; }
constexpr unsigned in_matrix(unsigned along, unsigned row) { return row * WIDE + (along % WIDE ^ row * WIDE / 8); }

// An octet of the weights of each of eight channels along their first axis, at one tap.
DEVICE void fetch_matrix(Octet* to, unsigned along, const Element* weights, unsigned channels, unsigned tap, unsigned octet, bool real) {
  constexpr unsigned EACH_TAP = NARROW < 8 ? NARROW : 8 * (MIRRORED ? OUT : IN);
  const Element* from = weights + (real ? (8 * channels * Kernel::COUNT + tap) * EACH_TAP + 8 * octet : 0);
  if constexpr (NARROW == 8) {
    EACH(row, 8) start_copy<(WIDE < 4)>(to + in_matrix(along, row), (const Octet*)(from + row * Kernel::COUNT * EACH_TAP), real);
  } else {
    Octet diagonal[8] = {};
    if (real) EACH(row, 8) EACH(l, NARROW) {
      const unsigned at = row / NARROW * NARROW + l;
      diagonal[row].at[at / 2] |= unsigned(from[row * Kernel::COUNT * EACH_TAP + l].bits) << at % 2 * 16;
    }
    EACH(row, 8) to[in_matrix(along, row)] = diagonal[row];
  }
}

DEVICE void fetch_filter(Octet* filter, const Element* weights, unsigned first_group, unsigned first_in, unsigned first_out) {
  sweep<GROUP_SLICE * ACROSS * ALONG, THREADS, 1>(opaque(threadIdx.x), [&](unsigned i) INLINE {
    const unsigned along = i % ALONG, across = i / ALONG % ACROSS, my_group = i / (ALONG * ACROSS), group = first_group + my_group;
    const unsigned deep = MIRRORED ? across : along, depth = deep % (2 * PAIRS), column = MIRRORED ? along : across;
    const Point met = tap_at(deep / (2 * PAIRS), depth);
    const unsigned in = first_in + depth % IN_SLICE, out = first_out + column % OUT_SLICE;
    const bool real = group < GROUPS && depth < DEPTH && in < IN && out < OUT;
    Octet* to = filter + my_group * NEXT_GROUP + matrix_at(along, across);
    if constexpr (MIRRORED) {
      const Point reach = Phases::point(column / OUT_SLICE) + Shift::size() - met * Dilation::size() * Phases::size();
      const Point tap = reach / KernelDilation::size();
      const bool meets = Kernel::holds(tap) && Unit::holds(reach % KernelDilation::size());
      fetch_matrix(to, along, weights, group * IN + in, Kernel::place(tap), out, real && meets);
    } else {
      fetch_matrix(to, along, weights, group * OUT + out, Kernel::place(met), in, real);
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
  static constexpr unsigned deep(unsigned pair, unsigned down) { return 2 * (down * PAIRS + pair); }
  static constexpr unsigned columns(unsigned g, unsigned deep, unsigned n) {
    return g * NEXT_GROUP + (MIRRORED ? matrix_at(n, deep) : matrix_at(deep, n));
  }

  DEVICE void multiply_as_warp(Sums& sums) const {
    const unsigned second = threadIdx.x / 8 % 2;
    EACH(pair, PAIRS) EACH(g, WARP_G) {
      Vector<unsigned, 2> b[DOWN][WARP_N];
      EACH(down, DOWN) EACH(n, WARP_N) {
        const unsigned along = MIRRORED ? n % WIDE : deep(pair, down) % WIDE + second;
        const Octet* mine = filter + (columns(0, second, 0) + in_matrix(along, threadIdx.x % 8));
        b[down][n] = load_matrices<2, MIRRORED>(mine, columns(g, deep(pair, down), n));
      }
      EACH(m, WARP_M) EACH(row, STRIP_ROWS) {
        const Octet a = rows(pair, g, m, row);
        EACH(down, DOWN) if (pixel_meeting(row, down) < STRIP)
          EACH(n, WARP_N) multiply(sums[g][m][pixel_meeting(row, down)][n], a, b[down][n]);
      }
    }
  }

  // Starting a batch of products takes as long as starting one.
  DEVICE void multiply_as_warpgroup(Sums& sums) const {
    using Steps = Grid<PAIRS, WARP_G, WARP_M, STRIP_ROWS>;
    constexpr unsigned BATCH = 3;
    EACH(batch, up(Steps::COUNT, BATCH)) {
      Octet a[BATCH];
      EACH(k, BATCH) if (const auto [pair, g, m, row] = Steps::point(batch * BATCH + k); batch * BATCH + k < Steps::COUNT)
        a[k] = rows(pair, g, m, row);
      begin_products();
      EACH(k, BATCH) if (const auto [pair, g, m, row] = Steps::point(batch * BATCH + k); batch * BATCH + k < Steps::COUNT)
        EACH(down, DOWN) if (pixel_meeting(row, down) < STRIP) {
          const unsigned start = columns(g, deep(pair, down), 0) + (MIRRORED ? 0 : deep(pair, down) % WIDE);
          start_product<WIDE, BAND, MIRRORED>(sums[g][m][pixel_meeting(row, down)][0], a[k], filter, start);
        }
      await_products_but<1>();
    }
    await_sums<sizeof(Sums) / 4>(sums[0][0][0][0]);
  }
};
