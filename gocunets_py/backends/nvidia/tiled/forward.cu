// The forward pass and the data gradient: for each tile, the patch times the filter, and then the epilogue.
constexpr unsigned OUT_SLICES = up(OUT, OUT_SLICE), SLICES = up(GROUPS, GROUP_SLICE) * OUT_SLICES, TURNS = ROUNDS * IN_SLICES;
using ResultBox = Box<Output, OutputEdges, OUT, OUT_SLICE, Result, Unit>;
static_assert(WARPS_M * WARP_M * 16 >= Strips::COUNT && COLUMNS % Phases::COUNT == 0 && (!WARPGROUPS || WARPS_M % 4 == 0));
static_assert(GROUP_SLICE == 1 || (IN_SLICES == 1 && OUT_SLICE == OUT));

template <class Prologue, class Epilogue>
DEVICE void convolve(unsigned block, Octet* filter, Letter* mailbox, Prologue prologue, Stored weights, Epilogue epilogue, Element* out) {
  using In = Operand<PatchBox, Prologue, TURNS>;
  // Results lie over the filter if that is fetched anew anyway, or else over the patch, if no copy is under way there.
  constexpr unsigned FILTER = in_lines(GROUP_SLICE * NEXT_GROUP), STAGES = IN_SLICES > 1 && ResultBox::SIZE > FILTER ? ResultBox::SIZE : FILTER;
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
    Sums sums = {};
#pragma unroll 1
    for (unsigned part = 0; part < IN_SLICES; part++) {
      const unsigned turn = round * IN_SLICES + part;
      const bool goes_on = TURNS > 1 && tile(turn + 1) < Tiles::COUNT;
      if (IN_SLICES > 1 && turn) fetch_filter(filter, weights.pointer, first_group, part * IN_SLICE, first_out);
      end_group_of_copies();
      in.template make<1>(patch(turn));
      if constexpr (WARPGROUPS) if (IN_SLICES > 1 || !turn) {  // before the next copies, which the fence would wait for
        await_all_groups_but<IN_SLICES == 1>();
        show_to_warpgroups();
      }
      if (goes_on) in.fetch(patch(turn + 1), turn + 1);
      end_group_of_copies();
      if (IN_SLICES > 1) await_all_groups_but<1>();
      __syncthreads();

      Factors factors{{}, filter + Factors::columns(my_group, 0, my_column)};
      EACH(m, WARP_M) factors.windows[m] = in.cells(turn) + my_group * IN_SLICE + window(my_strip + m * 16 + lane % 16);
      if constexpr (WARPGROUPS) factors.multiply_as_warpgroup(sums);
      else factors.multiply_as_warp(sums);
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
