// Pixels by output channels. A warp has WARP_M times 16 strips by WARP_N octets, in each of WARP_G groups.
//
// The data gradient is the same with the filter mirrored and its channel axes exchanged. Where the convolution has a
// stride, each pixel of a tile stands for a cell of the result in each of the Phases, which are further columns.
constexpr unsigned COLUMNS = WARPS_N * WARP_N, OUT_SLICE = COLUMNS / Phases::COUNT, OUT_SLICES = up(OUT, OUT_SLICE);
constexpr unsigned SLICES = up(GROUPS, GROUP_SLICE) * OUT_SLICES, TURNS = ROUNDS * IN_SLICES;
// The filter is matrices of 8 by 8, each in one piece. ALONG them the weights are contiguous, and the banks differ.
constexpr unsigned ALONG = MIRRORED ? COLUMNS : 2 * PAIRS * DOWN, ACROSS = MIRRORED ? 2 * PAIRS * DOWN : COLUMNS, LINE = 8 * ACROSS + 1;
constexpr unsigned NEXT_COLUMN = MIRRORED ? LINE : 8, NEXT_DEEP = MIRRORED ? 8 : LINE, NEXT_GROUP = ALONG * LINE;
using ResultBox = Box<Output, OutputEdges, OUT, OUT_SLICE, Result, Unit>;
static_assert(WARPS_M * WARP_M * 16 >= Strips::COUNT && COLUMNS % Phases::COUNT == 0 && (!WARPGROUPS || WARPS_M % 4 == 0));
static_assert(GROUP_SLICE == 1 || (IN_SLICES == 1 && OUT_SLICE == OUT));

// An octet of the weights of each of eight channels along their first axis, at one tap.
DEVICE void fetch_matrix(Octet* to, const Element* weights, unsigned channels, unsigned tap, unsigned octet, bool real) {
  constexpr unsigned EACH_TAP = NARROW < 8 ? NARROW : 8 * (MIRRORED ? OUT : IN);
  const Element* from = weights + (real ? (8 * channels * Kernel::COUNT + tap) * EACH_TAP + 8 * octet : 0);
  if constexpr (NARROW == 8) {
    EACH(row, 8) start_copy(to + row, (const Octet*)(from + row * Kernel::COUNT * EACH_TAP), real);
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

// Adds the products of a warp's windows with its columns of the filter. A warpgroup reads those where they lie.
DEVICE void multiply_windows(float (&sums)[WARP_G][WARP_M][STRIP][WARP_N][4], const Octet* (&windows)[WARP_M], const Octet* filter) {
  const unsigned lane = threadIdx.x % 32;
  if (!WARPGROUPS) filter += lane / 8 % 2 * NEXT_DEEP + lane % 8;
  EACH(pair, PAIRS) {
    const int second = lane / 16 * (in_window(2 * pair + 1) - in_window(2 * pair));
    EACH(g, WARP_G) {
      auto factor = [&](unsigned down) INLINE { return filter + g * NEXT_GROUP + 2 * (down * PAIRS + pair) * NEXT_DEEP; };
      Vector<unsigned, 2> b[DOWN][WARP_N];
      if constexpr (!WARPGROUPS) EACH(down, DOWN) EACH(n, WARP_N)
        b[down][n] = load_matrices<2, MIRRORED>(factor(down) + n * NEXT_COLUMN);
      EACH(m, WARP_M) EACH(row, STRIP_ROWS) {
        const Octet a = load_matrices<4, false>(windows[m] + second + (g * IN_SLICE + row * PATCH_ROW + in_window(2 * pair)));
        if constexpr (WARPGROUPS) begin_products();
        EACH(down, DOWN) if (const unsigned pixel = pixel_meeting(row, down); pixel < STRIP) {
          if constexpr (WARPGROUPS) start_product<NEXT_DEEP, NEXT_COLUMN, MIRRORED>(sums[g][m][pixel][0], a, factor(down));
          else EACH(n, WARP_N) multiply(sums[g][m][pixel][n], a, b[down][n]);
        }
        if constexpr (WARPGROUPS) await_products_but<2>();
      }
    }
  }
  if constexpr (WARPGROUPS) await_sums<WARP_G * WARP_M * STRIP * WARP_N * 4>(sums[0][0][0][0]);
}

template <class Prologue, class Epilogue>
DEVICE void convolve(unsigned block, Octet* filter, Letter* mailbox, Prologue prologue, Stored weights, Epilogue epilogue, Element* out) {
  using In = Operand<PatchBox, Prologue, TURNS>;
  // Results lie over the filter if that is fetched anew anyway, or else over the patch, if no copy is under way there.
  constexpr unsigned FILTER = GROUP_SLICE * NEXT_GROUP, STAGES = IN_SLICES > 1 && ResultBox::SIZE > FILTER ? ResultBox::SIZE : FILTER;
  constexpr unsigned INPUT = STAGES + Epilogue::STAGED * ResultBox::STAGE;
  constexpr unsigned RESULTS = IN_SLICES > 1 ? 0 : INPUT + (In::COPIES == 1 ? In::STAGES : In::SIZE);
  static_assert((INPUT + In::SIZE) * 16 <= SHARED_BYTES && (RESULTS + ResultBox::SIZE) * 16 <= SHARED_BYTES);
  In in{prologue, filter + INPUT};
  Octet *stages = filter + STAGES, *results = filter + RESULTS;

  const unsigned slice = block % SLICES, split = block / SLICES, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned first_group = slice / OUT_SLICES * GROUP_SLICE, first_out = slice % OUT_SLICES * OUT_SLICE;
  const unsigned my_strip = warp % WARPS_M * WARP_M * 16, my_column = warp / WARPS_M % WARPS_N * WARP_N;
  const unsigned my_group = warp / (WARPS_M * WARPS_N) % WARPS_G * WARP_G;

  auto tile = [&](unsigned turn) INLINE { return split + turn / IN_SLICES * SPLITS; };
  auto patch = [&](unsigned turn) INLINE { return patch_under(tile(turn), first_group, turn % IN_SLICES * IN_SLICE, first_out == 0); };
  ResultBox result{{}, first_group, first_out};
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
      if constexpr (WARPGROUPS) show_to_warpgroups();
      __syncthreads();

      const Octet* windows[WARP_M];
      EACH(m, WARP_M) windows[m] = in.cells(turn) + my_group * IN_SLICE + window(my_strip + m * 16 + lane % 16);
      multiply_windows(sums, windows, filter + my_group * NEXT_GROUP + my_column * NEXT_COLUMN);
      __syncthreads();
    }

    EACH(m, WARP_M) EACH(half, 2) {
      const unsigned strip = my_strip + m * 16 + half * 8 + lane / 4;
      const unsigned top = Phases::COUNT * STRIP == 1 ? strip : Result::place(top_of(strip) * Phases::size());
      Octet* mine = results + (top * ResultBox::PITCH + my_group * OUT_SLICE);
      if (Strips::COUNT == WARPS_M * WARP_M * 16 || strip < Strips::COUNT) EACH(n, WARP_N) {
        const unsigned column = my_column + n, phase = column / OUT_SLICE;
        Octet* to = Phases::COUNT == 1 ? mine + my_column + n : mine + (Result::place(Phases::point(phase)) * ResultBox::PITCH + column % OUT_SLICE);
        EACH(g, WARP_G) EACH(s, STRIP)
          to[Result::place({0, 0, s * Phases::size().y, 0}) * ResultBox::PITCH + g * OUT_SLICE].at[lane % 4] =
              round_pair(sums[g][m][s][n][2 * half], sums[g][m][s][n][2 * half + 1]);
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
    if ((Prologue::IS_LOOP || IN_SLICES > 1) && ROUNDS > 1) __syncthreads();
  }

  if constexpr (Epilogue::SUMS) {
    const unsigned column = threadIdx.x % meeting.CELLS / 8;
    epilogue.finish(8 * result.octet(column) + threadIdx.x % 8, [&](auto& total) INLINE {
      return meeting.fold(epilogue.state0, total, (char*)filter) && result.has_octet(column);
    });
  }
}
