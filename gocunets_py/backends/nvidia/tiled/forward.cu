// Pixels by output channels. A warp has WARP_M times 16 strips by WARP_N octets, in each of WARP_G groups.
//
// The data gradient is the same with the filter mirrored and its channel axes exchanged. Where the convolution has a
// stride, each pixel of a tile stands for a cell of the result in each of the Phases, which are further columns.
constexpr unsigned COLUMNS = WARPS_N * WARP_N, OUT_SLICE = COLUMNS / Phases::COUNT, OUT_SLICES = up(OUT, OUT_SLICE);
constexpr unsigned SLICES = up(GROUPS, GROUP_SLICE) * OUT_SLICES, TURNS = ROUNDS * IN_SLICES;
constexpr unsigned ALONG = MIRRORED ? COLUMNS : 2 * PAIRS * DOWN, LINE = ALONG | 1, LINES = 8 * (MIRRORED ? 2 * PAIRS * DOWN : COLUMNS);
using ResultBox = Box<Output, GROUPS * OUT, Result, Unit, GROUP_SLICE * OUT_SLICE>;
static_assert(WARPS / WARPS_G / WARPS_N * WARP_M * 16 >= Strips::COUNT && COLUMNS % Phases::COUNT == 0);
static_assert(GROUP_SLICE == 1 || (IN_SLICES == 1 && OUT_SLICE == OUT));

// An octet of the weights of one of their first axis's channels, at one tap.
DEVICE void fetch_weights(Octet* to, const Element* weights, unsigned channel, unsigned tap, unsigned octet, bool real) {
  const unsigned row = real ? channel * Kernel::COUNT + tap : 0;
  if constexpr (NARROW == 8) {
    start_copy(to, (const Octet*)weights + (real ? row * (MIRRORED ? OUT : IN) + octet : 0), real);
  } else {
    Octet diagonal = {};
    EACH(l, NARROW) {
      const unsigned at = channel % 8 / NARROW * NARROW + l, bits = unsigned(weights[row * NARROW + l].bits) << at % 2 * 16;
      EACH(word, 4) diagonal.at[word] |= real && at / 2 == word ? bits : 0;
    }
    *to = diagonal;
  }
}

DEVICE void fetch_filter(Octet* filter, const Element* weights, unsigned first_group, unsigned first_in, unsigned first_out) {
  sweep<GROUP_SLICE * LINES * ALONG, THREADS, 4>(opaque(threadIdx.x), [&](unsigned i) INLINE {
    const unsigned line = i / ALONG, group = first_group + line / LINES, across = line % LINES / 8;
    const unsigned deep = MIRRORED ? across : i % ALONG, depth = deep % (2 * PAIRS), column = MIRRORED ? i % ALONG : across;
    const Point met = tap_at(deep / (2 * PAIRS), depth);
    const unsigned in = first_in + depth % IN_SLICE, out = first_out + column % OUT_SLICE;
    const bool real = group < GROUPS && depth < DEPTH && in < IN && out < OUT;
    Octet* to = filter + line * LINE + i % ALONG;
    if constexpr (MIRRORED) {
      const Point reach = Phases::point(column / OUT_SLICE) + Shift::size() - met * Dilation::size() * Phases::size();
      const Point tap = reach / KernelDilation::size();
      const bool meets = Kernel::holds(tap) && Unit::holds(reach % KernelDilation::size());
      fetch_weights(to, weights, (group * IN + in) * 8 + line % 8, Kernel::place(tap), out, real && meets);
    } else {
      fetch_weights(to, weights, (group * OUT + out) * 8 + line % 8, Kernel::place(met), in, real);
    }
  });
}

template <class Prologue, class Epilogue>
DEVICE void convolve(unsigned block, Octet* filter, Letter* mailbox, Prologue prologue, Stored weights, Epilogue epilogue, Element* out) {
  using In = Operand<PatchBox, Prologue, TURNS>;
  constexpr unsigned STAGES = GROUP_SLICE * LINES * LINE, INPUT = STAGES + Epilogue::STAGED * ResultBox::STAGE;
  constexpr unsigned RESULTS = INPUT + (In::COPIES == 1 ? In::STAGES : In::SIZE);  // over the patch, if no copy is under way
  static_assert((INPUT + In::SIZE) * 16 <= SHARED_BYTES && (RESULTS + ResultBox::SIZE) * 16 <= SHARED_BYTES);
  In in{prologue, filter + INPUT};
  Octet *stages = filter + STAGES, *results = filter + RESULTS;

  const unsigned slice = block % SLICES, split = block / SLICES, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned first_group = slice / OUT_SLICES * GROUP_SLICE, first_out = slice % OUT_SLICES * OUT_SLICE;
  const unsigned my_column = warp % WARPS_N * WARP_N, my_group = warp / WARPS_N % WARPS_G * WARP_G;
  const unsigned my_strip = warp / (WARPS_N * WARPS_G) * WARP_M * 16;
  const Octet* my_filter = filter + my_group * LINES * LINE + (MIRRORED ? lane % 16 * LINE + my_column : (my_column * 8 + lane % 8) * LINE + lane / 8 % 2);

  auto tile = [&](unsigned turn) INLINE { return split + turn / IN_SLICES * SPLITS; };
  auto patch = [&](unsigned turn) INLINE { return patch_under(tile(turn), first_group, turn % IN_SLICES * IN_SLICE, first_out == 0); };
  ResultBox result{{}, first_group * OUT + first_out, end_group(first_group) * OUT};
  in.fetch(patch(0), 0);
  fetch_filter(filter, weights.pointer, first_group, 0, first_out);
  end_group_of_copies();
  const auto meeting = [&]() INLINE {
    if constexpr (Epilogue::SUMS) return Meeting<GROUP_SLICE * OUT_SLICE, 8, SPLITS, typename Epilogue::State0>(mailbox, slice, split);
    else return 0;
  }();

#pragma unroll 1
  for (unsigned round = 0; round < ROUNDS && tile(round * IN_SLICES) < Tiles::COUNT; round++) {
    result.corner = Tiles::point(tile(round * IN_SLICES)) * Result::size();
    result.stage(epilogue, stages);
    float sums[WARP_G][WARP_M][STRIP][WARP_N][4] = {};
#pragma unroll 1
    for (unsigned part = 0; part < IN_SLICES; part++) {
      const unsigned turn = round * IN_SLICES + part;
      const bool goes_on = TURNS > 1 && tile(turn + 1) < Tiles::COUNT;
      if (IN_SLICES > 1 && turn) fetch_filter(filter, weights.pointer, first_group, part * IN_SLICE, first_out);
      end_group_of_copies();
      in.template make<1>(patch(turn));
      if (goes_on) in.fetch(patch(turn + 1), turn + 1);
      end_group_of_copies();
      if (IN_SLICES > 1) await_all_groups_but<1>();
      __syncthreads();

      const Octet* windows[WARP_M];
      EACH(m, WARP_M) windows[m] = in.cells(turn) + my_group * IN_SLICE + window(my_strip + m * 16 + lane % 16);
      EACH(pair, PAIRS) {
        const int offset = in_window(2 * pair) + lane / 16 * (in_window(2 * pair + 1) - in_window(2 * pair));
        EACH(g, WARP_G) {
          Vector<unsigned, 2> b[DOWN][WARP_N];
          EACH(down, DOWN) EACH(n, WARP_N) {
            const unsigned deep = 2 * (down * PAIRS + pair);
            b[down][n] = load_matrices<2, MIRRORED>(my_filter + g * LINES * LINE + (MIRRORED ? 8 * deep * LINE + n : 8 * n * LINE + deep));
          }
          EACH(m, WARP_M) EACH(row, STRIP_ROWS) {
            const Octet a = load_matrices<4, false>(windows[m] + g * IN_SLICE + row * PATCH_ROW + offset);
            EACH(down, DOWN) if (pixel_meeting(row, down) < STRIP)
              EACH(n, WARP_N) multiply(sums[g][m][pixel_meeting(row, down)][n], a, b[down][n]);
          }
        }
      }
      __syncthreads();
    }

    EACH(m, WARP_M) EACH(half, 2) {
      const unsigned strip = my_strip + m * 16 + half * 8 + lane / 4;
      const unsigned top = Phases::COUNT * STRIP == 1 ? strip : Result::place(top_of(strip) * Phases::size());
      if (strip < Strips::COUNT) EACH(n, WARP_N) EACH(g, WARP_G) EACH(s, STRIP) {
        const unsigned column = my_column + n, phase = Phases::COUNT == 1 ? 0 : column / OUT_SLICE;
        const unsigned cell = top + Result::place(Phases::point(phase) + Point{0, 0, s * Phases::size().y, 0});
        Octet& to = results[cell * ResultBox::PITCH + (my_group + g - phase) * OUT_SLICE + column];
        to.at[lane % 4] = round_pair(sums[g][m][s][n][2 * half], sums[g][m][s][n][2 * half + 1]);
      }
    }
    auto each_result = [&](auto body) INLINE {
      await_all_groups_but<1>();
      __syncthreads();
      result.template each<2>([&](Cell cell) INLINE {
        if (!cell.real) return;
        if (STORES_RESULT) ((Octet*)out)[result.offset(cell)] = results[cell.slot];
        body(cell.place, true, stages + cell.stage, ResultBox::STAGE, results + cell.slot);
      });
    };
    if constexpr (Epilogue::IS_LOOP) epilogue.run(8 * opaque(result.octet()), each_result);
    else each_result([](unsigned, bool, const Octet*, unsigned, Octet*) INLINE {});
    if (Prologue::IS_LOOP && ROUNDS > 1) __syncthreads();
  }

  if constexpr (Epilogue::SUMS) {
    const unsigned channel = 8 * result.first_octet + threadIdx.x % meeting.CELLS;
    const bool is_real = channel < 8 * result.end_octet;
    epilogue.finish(is_real ? channel : 0, [&](auto& total) INLINE { return meeting.fold(epilogue.state0, total, (char*)filter) && is_real; });
  }
}
