// Boxes of cells, and their way from memory through a prologue into shared memory.
constexpr unsigned WARPS = THREADS / 32, GROUP_SLICE = WARPS_G * WARP_G;
constexpr unsigned in_lines(unsigned octets) { return up(octets, 8) * 8; }

// A sample and three spatial axes. What lies before an edge wraps around, and so is past the other.
struct Point { unsigned n, z, y, x; };
#define BY_AXIS(op) \
  constexpr Point operator op(Point a, Point b) { return {a.n op b.n, a.z op b.z, a.y op b.y, a.x op b.x}; }
BY_AXIS(+) BY_AXIS(-) BY_AXIS(*) BY_AXIS(/) BY_AXIS(%)

template <unsigned N, unsigned Z, unsigned Y, unsigned X> struct Grid {
  static constexpr unsigned COUNT = N * Z * Y * X;
  static constexpr Point size() { return {N, Z, Y, X}; }
  static constexpr Point point(unsigned i) { return {N > 1 ? i / (Z * Y * X) : 0, i / (Y * X) % Z, i / X % Y, i % X}; }
  static constexpr unsigned place(Point p) { return ((p.n * Z + p.z) * Y + p.y) * X + p.x; }
  static constexpr bool holds(Point p) { return (!N || p.n < N) & (!Z || p.z < Z) & (!Y || p.y < Y) & (!X || p.x < X); }
};
using Unit = Grid<1, 1, 1, 1>;

struct Cell {
  bool real, owned;  // not padding; and of all the blocks that load it, this one stores what is made of it
  unsigned place;    // in the tensor
  unsigned slot;     // in the box, whose cells are an odd number of octets apart, so that eight lie in different banks
  unsigned stage;    // in a stage, where it is this thread's alone
};

// Cells that are Step apart in a Tensor, filled up to ROOM. Edges has a zero for each axis along which no box leaves it.
// Of each of the block's groups it has a SLICE of the EACH_GROUP octets. A thread keeps to one octet.
template <class Tensor, class Edges, unsigned EACH_GROUP, unsigned SLICE, class Cells, class Step, unsigned ROOM = Cells::COUNT> struct Box {
  static constexpr unsigned OCTETS = GROUP_SLICE * SLICE, ROWS = THREADS / OCTETS, PITCH = OCTETS | 1;
  static constexpr unsigned SIZE = in_lines(ROOM * PITCH), STAGE = in_lines(ROOM * OCTETS);
  static constexpr bool THROUGH_CACHE = PITCH > OCTETS && (OCTETS > 2 || OCTETS == GROUPS * EACH_GROUP);
  Point corner;
  unsigned first_group, first_octet;
  Point owned = {};

  DEVICE bool has_octet(unsigned column = threadIdx.x % OCTETS) const {
    if (GROUP_SLICE > 1) return GROUPS % GROUP_SLICE == 0 || first_group + column / SLICE < GROUPS;
    return EACH_GROUP % SLICE == 0 || first_octet + column < EACH_GROUP;
  }
  DEVICE unsigned octet(unsigned column = threadIdx.x % OCTETS) const {
    return has_octet(column) ? first_group * EACH_GROUP + first_octet + column : 0;
  }
  DEVICE unsigned offset(Cell cell) const { return cell.place * GROUPS * EACH_GROUP + octet(); }

  template <int UNROLL, class Body> DEVICE void each(Body body) const {
    const unsigned thread = opaque(threadIdx.x) % THREADS, column = thread % OCTETS;
    if (thread < ROWS * OCTETS) sweep<ROOM, ROWS, UNROLL>(thread / OCTETS, [&](unsigned i) INLINE {
      const Point in = Cells::point(i), at = corner + in * Step::size();
      const bool real = Edges::holds(at) & has_octet() & (ROOM == Cells::COUNT || i < Cells::COUNT);
      const bool mine = (in.n < owned.n) & (in.z < owned.z) & (in.y < owned.y) & (in.x < owned.x);
      body(Cell{real, mine, Tensor::place(at), i * PITCH + column, i * OCTETS + column});
    });
  }

  // Starts copies of a loop's large operands.
  template <class Loop> DEVICE void stage(const Loop& loop, Octet* stages) const {
    if constexpr (Loop::STAGED > 0) each<4>([&](Cell cell) INLINE {
      if (cell.real) loop.fetch(cell.place, 8 * octet(), stages + cell.stage, STAGE);
    });
  }
};

// In place of a prologue or an epilogue. loops.py writes the others.
struct Stored {
  static constexpr bool IS_LOOP = false, SUMS = false;
  static constexpr unsigned STAGED = 0;
  const Element* pointer;
};

// A box for each of a block's TURNS. The next one is under way while this one is multiplied: a stored operand goes to
// a second copy, and a prologue's operands go to stages.
template <class Box, class Prologue, unsigned TURNS> struct Operand {
  static constexpr unsigned COPIES = Prologue::IS_LOOP || TURNS == 1 ? 1 : 2;
  static constexpr unsigned STAGES = Prologue::STAGED * Box::STAGE, SIZE = STAGES + COPIES * Box::SIZE;
  Prologue prologue;
  Octet* memory;

  DEVICE Octet* cells(unsigned turn) const { return memory + STAGES + turn % COPIES * Box::SIZE; }

  DEVICE void fetch(Box box, unsigned turn) const {
    if constexpr (Prologue::IS_LOOP) box.stage(prologue, memory);
    else box.template each<4>([&](Cell cell) INLINE {
      start_copy<Box::THROUGH_CACHE && (!WARPGROUPS || TURNS == 1)>(cells(turn) + cell.slot, (const Octet*)prologue.pointer + (cell.real ? box.offset(cell) : 0), cell.real);
    });
  }

  // Awaits the box, but not the LATER groups of copies. Padding stays zero, whatever the prologue would make of it.
  template <int LATER> DEVICE void make(Box box) {
    if constexpr (!Prologue::IS_LOOP) await_all_groups_but<LATER>();
    else prologue.run(8 * opaque(box.octet()), [&](auto body) INLINE {
      await_all_groups_but<LATER>();
      box.template each<2>([&](Cell cell) INLINE {
        if (cell.real) body(cell.place, cell.owned, memory + cell.stage, Box::STAGE, cells(0) + cell.slot);
        else cells(0)[cell.slot] = {};
      });
    });
  }
};
