// Running reductions, and their way across threads and blocks. All fold in a fixed order, so every run gives the same bits.
constexpr unsigned PITCH = THREADS + 4;  // keeps one thread's lanes in different banks of shared memory

template <class T> struct Sum {
  T value;
  DEVICE void add(T x) { value += x; }
  DEVICE void merge(const Sum& other) { add(other.value); }
};
template <class T> struct Product {
  T value;
  DEVICE void add(T x) { value *= x; }
  DEVICE void merge(const Product& other) { add(other.value); }
};
template <bool MAX, bool SKIP_NAN, class T> DEVICE bool beats(T a, T b) {
  return !(MAX ? a <= b : a >= b) && (SKIP_NAN ? a == a : b == b);
}
template <class T, bool MAX, bool SKIP_NAN> struct Extreme {
  T value;
  DEVICE void add(T x) { value = !SKIP_NAN ? (MAX ? maximum(value, x) : minimum(value, x)) : beats<MAX, true>(x, value) ? x : value; }
  DEVICE void merge(const Extreme& other) { add(other.value); }
};
// It starts as the worst value at position 0, which is the right answer when nothing beats that.
template <class T, bool MAX, bool SKIP_NAN> struct Winner {
  T value;
  unsigned index;
  DEVICE void take(bool wins, T x, unsigned at) { value = wins ? x : value; index = wins ? at : index; }
  DEVICE void add_later(T x, unsigned at) { take(beats<MAX, SKIP_NAN>(x, value), x, at); }
  DEVICE void add(T x, unsigned at) { take(at < index ? !beats<MAX, SKIP_NAN>(value, x) : beats<MAX, SKIP_NAN>(x, value), x, at); }
  DEVICE void merge(const Winner& other) { add(other.value, other.index); }
};

// A block is teams of ROWS by COLUMNS threads, and each column of a team folds its rows: sixteen to one a round.
template <unsigned COLUMNS, unsigned ROWS, unsigned LEFT, int N, class State> DEVICE void fold_rows(State* shared) {
  __syncthreads();
  if constexpr (LEFT > 1) {
    constexpr unsigned NEXT = (LEFT + 15) / 16, TEAMS = THREADS / (ROWS * COLUMNS);
    sweep<N * TEAMS * NEXT * COLUMNS, THREADS, 1>(threadIdx.x, [&](unsigned job) INLINE {
      unsigned group = job / (NEXT * COLUMNS);
      State* cell = shared + group / TEAMS * PITCH + group % TEAMS * ROWS * COLUMNS + job % (NEXT * COLUMNS);
      State total = *cell;
      EACH(k, (LEFT - 1) / NEXT)
        if (LEFT % NEXT == 0 || job / COLUMNS % NEXT + (k + 1) * NEXT < LEFT) total.merge(cell[(k + 1) * NEXT * COLUMNS]);
      *cell = total;
    });
    fold_rows<COLUMNS, ROWS, NEXT, N>(shared);
  }
}

// Leaves every thread with its column's totals.
template <unsigned COLUMNS, unsigned ROWS, int N, class State> DEVICE void across_block(State (&state)[N], char* memory) {
  State* shared = reinterpret_cast<State*>(memory);
  __syncthreads();  // an earlier fold may still be being read
  EACH(l, N) shared[l * PITCH + threadIdx.x] = state[l];
  fold_rows<COLUMNS, ROWS, ROWS, N>(shared);
  const unsigned team = threadIdx.x / (ROWS * COLUMNS) % (THREADS / (ROWS * COLUMNS));
  EACH(l, N) state[l] = shared[l * PITCH + team * ROWS * COLUMNS + threadIdx.x % COLUMNS];
}

// ---- Blocks post their totals in a mailbox, which is all zeros between kernels. A letter is written at once and is
// never zero, so it needs no flag, and no fence that would wait for the block's other stores.
using Letter = unsigned long long;
constexpr unsigned TICKET_LETTERS = 16;

template <class State> struct Letters {
  static constexpr unsigned WORDS = up(sizeof(State), 4), COUNT = State::FLOATS ? up(WORDS, 2) : WORDS;
  union Contents { State state; unsigned words[WORDS + 1]; };
  Letter at[COUNT];

  // Two floats share a letter. Only a NaN has all its bits set, and another NaN does as well.
  DEVICE static void post(State state, volatile Letter* to) {
    const Contents c{state};
    EACH(k, COUNT) {
      const unsigned first = State::FLOATS ? minimum(c.words[2 * k], ~1u) : 0, second = State::FLOATS ? 2 * k + 1 : k;
      to[k] = Letter(second < WORDS ? c.words[second] : 0) << 32 | ~first;
    }
  }
  DEVICE State open() const {
    Contents c{};
    EACH(w, WORDS) c.words[w] = !State::FLOATS ? at[w] >> 32 : w % 2 ? at[w / 2] >> 32 : ~at[w / 2];
    return c.state;
  }
};

// The SPLITS blocks that share some results. Each takes a ticket as it starts, so the one with the last knows that the
// others are running, and can wait for them. The counter wraps to zero by itself.
template <unsigned COLUMNS, unsigned LANES, unsigned SPLITS, class State> struct Meeting {
  static constexpr unsigned CELLS = COLUMNS * LANES, ROWS = THREADS / CELLS, EACH_CELL = Letters<State>::COUNT;
  static constexpr unsigned PAIRS = up(SPLITS * CELLS * EACH_CELL, 2), TRIPS = up(SPLITS, ROWS), BATCH = up(TRIPS, up(TRIPS * EACH_CELL, 32));
  volatile Letter* letters;
  unsigned split, ticket = 0;

  DEVICE Meeting(Letter* mailbox, unsigned number, unsigned split) : split(split) {
    mailbox += number * (TICKET_LETTERS + 2 * PAIRS);
    letters = mailbox + TICKET_LETTERS;
    if (SPLITS > 1 && threadIdx.x == 0) ticket = atomicInc(reinterpret_cast<unsigned*>(mailbox), SPLITS - 1);
  }

  // Gives true to one thread of one block for each cell, which is a lane of a column.
  DEVICE bool fold(State (&state)[LANES], State& total, char* memory) const {
    State* shared = reinterpret_cast<State*>(memory);
    let_next_kernel_start();
    const bool is_last = __syncthreads_or(ticket == SPLITS - 1), has_cell = threadIdx.x < CELLS;
    EACH(l, LANES) shared[l * PITCH + threadIdx.x] = state[l];
    fold_rows<COLUMNS, THREADS / COLUMNS, THREADS / COLUMNS, LANES>(shared);
    if (has_cell) total = shared[threadIdx.x % LANES * PITCH + threadIdx.x / LANES];
    if constexpr (SPLITS > 1) {
      if (has_cell) Letters<State>::post(total, letters + (split * CELLS + threadIdx.x) * EACH_CELL);
      if (!is_last) return false;
      __syncthreads();
      shared[threadIdx.x] = collect();
      fold_rows<CELLS, ROWS, ROWS, 1>(shared);
      total = shared[threadIdx.x];
      clear();
    }
    return has_cell;
  }

  DEVICE void clear() const {
    auto* pairs = (Vector<Letter, 2>*)letters;
    sweep<PAIRS, THREADS, 4>(threadIdx.x, [&](unsigned i) INLINE { pairs[i] = {}; });
  }

  // One cell of every ROWS-th block.
  DEVICE State collect() const {
    State total;
    const unsigned end = threadIdx.x < ROWS * CELLS ? SPLITS * CELLS : 0;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < end; first += BATCH * ROWS * CELLS) {
      volatile Letter* from = letters + first * EACH_CELL;
      auto each = [&](auto body) INLINE {
        EACH(k, BATCH) if (SPLITS % (BATCH * ROWS) == 0 || first + k * ROWS * CELLS < end) EACH(n, EACH_CELL) body(k, n);
      };
      Letters<State> batch[BATCH] = {};
      for (bool missing = true; missing;) {
        missing = false;
        each([&](int k, int n) INLINE { if (!unsigned(batch[k].at[n])) batch[k].at[n] = from[k * ROWS * CELLS * EACH_CELL + n]; });
        each([&](int k, int n) INLINE { missing |= !unsigned(batch[k].at[n]); });
      }
      each([&](int k, int n) INLINE { if (!n) total.merge(batch[k].open()); });
    }
    return total;
  }
};
