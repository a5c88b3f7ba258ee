// What both kernels know of the input. kernel.py puts the problem and the tiling before this, as constants.
//
// A block copies the patch of input under a tile of output pixels to shared memory once, and every tap reads it from
// there. It serves GROUP_SLICE groups, and stays for every SPLITS-th tile. Groups of fewer than eight channels are
// the diagonal blocks of a group of eight: most of what is multiplied is then zero, but memory is what they wait for.
constexpr unsigned ROUNDS = up(Tiles::COUNT, SPLITS), IN_SLICES = up(IN, IN_SLICE), GROUP_SLICE = WARPS_G * WARP_G;
// What one output pixel meets of a group is DEPTH octets, tap by tap. A product takes them in pairs.
constexpr unsigned DEPTH = Taps::COUNT * IN_SLICE, PAIRS = up(DEPTH, 2);
using PatchBox = Box<Input, GROUPS * IN, Patch, Step, GROUP_SLICE * IN_SLICE>;

DEVICE unsigned end_group(unsigned first_group) { return minimum(first_group + GROUP_SLICE, GROUPS); }

DEVICE PatchBox patch_under(unsigned tile, unsigned first_group, unsigned first_in, bool stores) {
  const Point number = Tiles::point(tile), advance = Tile::size() * Stride::size();
  const Point is_last = (number + Unit::size()) / Tiles::size(), owned = advance + is_last * Patch::size();
  const Point corner = number * advance * Step::size() - Before::size();
  return {corner, first_group * IN + first_in, end_group(first_group) * IN, stores ? owned : Point{}};
}

// Where a pixel's window starts in the patch.
DEVICE unsigned window(unsigned pixel) {
  return Patch::place(Tile::point(pixel < Tile::COUNT ? pixel : 0) * Stride::size()) * PatchBox::PITCH;
}

// Where one of its DEPTH octets lies in a window. One past the end only fills a pair, and meets zeros.
constexpr unsigned in_window(unsigned depth) {
  return Patch::place(Taps::point(depth / IN_SLICE % Taps::COUNT) * Dilation::size()) * PatchBox::PITCH + depth % IN_SLICE;
}
