// What both kernels know of the input. kernel.py puts the problem and the tiling before this, as constants.
//
// A block copies the patch of input under a tile of output pixels to shared memory once, and every tap reads it from
// there. It serves GROUP_SLICE groups, and stays for every SPLITS-th tile. Groups of fewer than eight channels are
// the diagonal blocks of a group of eight: most of what is multiplied is then zero, but memory is what they wait for.
constexpr unsigned ROUNDS = up(Tiles::COUNT, SPLITS), IN_SLICES = up(IN, IN_SLICE);
// A row of a matrix is a strip of STRIP pixels, one below another, so that a patch's row is loaded once for DOWN taps.
// What one of those meets of a group is DEPTH octets, over the Others. A product takes them in pairs.
constexpr unsigned DOWN = STRIP > 1 ? Taps::size().y : 1, STRIP_ROWS = (STRIP - 1) * Stride::size().y + DOWN;
using Others = Grid<1, Taps::size().z, Taps::size().y / DOWN, Taps::size().x>;
using Strips = Grid<Tile::size().n, Tile::size().z, Tile::size().y / STRIP, Tile::size().x>;
constexpr unsigned DEPTH = Others::COUNT * IN_SLICE, PAIRS = up(DEPTH, 2);
using PatchBox = Box<Input, InputEdges, IN, IN_SLICE, Patch, Step>;

DEVICE PatchBox patch_under(unsigned tile, unsigned first_group, unsigned first_in, bool stores) {
  const Point number = Tiles::point(tile), advance = Tile::size() * Stride::size();
  const Point is_last = (number + Unit::size()) / Tiles::size(), owned = advance + is_last * Patch::size();
  const Point corner = number * advance * Step::size() - Before::size();
  return {corner, first_group, first_in, stores ? owned : Point{}};
}

DEVICE Point top_of(unsigned strip) { return Strips::point(strip < Strips::COUNT ? strip : 0) * Point{1, 1, STRIP, 1}; }

// Where a strip's window starts in the patch, and how far on its next row is.
DEVICE unsigned window(unsigned strip) { return Patch::place(top_of(strip) * Stride::size()) * PatchBox::PITCH; }
constexpr unsigned PATCH_ROW = Patch::size().x * PatchBox::PITCH;

// The strip's pixel that meets this row with the tap that is so far down, or STRIP.
constexpr unsigned pixel_meeting(unsigned row, unsigned down) {
  return row < down || (row - down) % Stride::size().y || (row - down) / Stride::size().y >= STRIP ? STRIP : (row - down) / Stride::size().y;
}

constexpr Point tap_at(unsigned down, unsigned depth) { return Others::point(depth / IN_SLICE % Others::COUNT) + Point{0, 0, down, 0}; }

// Where one of its DEPTH octets lies in a window. One past the end only fills a pair, and meets zeros.
constexpr unsigned in_window(unsigned depth) { return Patch::place(tap_at(0, depth) * Dilation::size()) * PatchBox::PITCH + depth % IN_SLICE; }
