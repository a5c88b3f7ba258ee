// Stand-ins for the tensor-core instructions, from NVIDIA's description of their fragments. Lanes meet at block-wide
// barriers, so all warps must run the same sequence. Copies land only when they are awaited, as late as is allowed.
#undef BLOCK_MEMORY
#define BLOCK_MEMORY(name) Vector<unsigned, 4>* name = block_memory
__shared__ Vector<unsigned, 4> block_memory[SHARED_BYTES / 16];
#undef UNCHECKED
#define UNCHECKED __attribute__((no_sanitize_address, noinline))
using Words = Vector<unsigned, 4>;

static struct Copy { Words* to; Words data; unsigned group; } copies[THREADS][160];
static unsigned copy_count[THREADS], group_count[THREADS];
static Words posted[THREADS], posted_b[THREADS];

UNCHECKED void queue(Words* to, Words data) { copies[threadIdx.x][copy_count[threadIdx.x]++] = {to, data, group_count[threadIdx.x]}; }
template <bool THROUGH_CACHE = false> void start_copy(Words* to, const Words* from, bool real) {
  Words data = *from;
  *to = {~0u, ~0u, ~0u, ~0u};
  queue(to, real ? data : Words{});
}
UNCHECKED void end_group_of_copies() { group_count[threadIdx.x]++; }
template <int LATEST> UNCHECKED void await_all_groups_but() {
  unsigned kept = 0, me = threadIdx.x;
  for (unsigned i = 0; i < copy_count[me]; i++)
    if (Copy copy = copies[me][i]; copy.group + LATEST < group_count[me]) *copy.to = copy.data;
    else copies[me][kept++] = copy;
  copy_count[me] = kept;
}

UNCHECKED const Words* post(Words a, Words b = {}) {
  __syncthreads();
  posted[threadIdx.x] = a, posted_b[threadIdx.x] = b;
  __syncthreads();
  return posted + threadIdx.x / 32 * 32;
}
UNCHECKED unsigned half(const Words& words, unsigned i) { return words.at[i / 2] >> i % 2 * 16 & 0xffff; }

template <bool TRANSPOSED> UNCHECKED Words exchange_rows(Words mine) {
  const Words* rows = post(mine);
  unsigned lane = threadIdx.x % 32;
  Words result = {};
  for (unsigned matrix = 0; matrix < 4; matrix++)
    for (unsigned i = 0; i < 2; i++) {
      unsigned row = lane / 4, column = lane % 4 * 2 + i;
      result.at[matrix] |= (TRANSPOSED ? half(rows[matrix * 8 + column], row) : half(rows[matrix * 8 + row], column)) << 16 * i;
    }
  return result;
}
template <int COUNT, bool TRANSPOSED> Vector<unsigned, COUNT> load_matrices(const Words* row, unsigned further) {
  Words four = exchange_rows<TRANSPOSED>(row[further]);
  return *(Vector<unsigned, COUNT>*)&four;
}

UNCHECKED void multiply(float* sums, Words a, Vector<unsigned, 2> b) {
  const Words *as = post(a, {b.at[0], b.at[1]}), *bs = posted_b + threadIdx.x / 32 * 32;
  for (unsigned i = 0; i < 4; i++)
    for (unsigned k = 0; k < 16; k++) {
      unsigned m = threadIdx.x % 32 / 4 + i / 2 * 8, n = threadIdx.x % 4 * 2 + i % 2;
      unsigned short left = half(as[m % 8 * 4 + k % 8 / 2], (k / 8 * 2 + m / 8) * 2 + k % 2);
      unsigned short right = half(bs[n * 4 + k % 8 / 2], k / 8 * 2 + k % 2);
      sums[i] += decode(Element{left}) * decode(Element{right});
    }
}

UNCHECKED unsigned of_first_warp(unsigned mine) { return post({mine})[-int(threadIdx.x / 32 % 4 * 32)].at[0]; }
void show_to_warpgroups() {}
void begin_products() {}
// A swizzle changes an address by its own higher bits. Rows run along the depth or, transposed, along the columns.
template <unsigned WIDE, unsigned BAND, bool TRANSPOSED> void start_product(float* sums, Words a, const Words* b, unsigned further) {
  const unsigned row = threadIdx.x % 8, deep = threadIdx.x / 8 % 2, start = of_first_warp(b - block_memory) + further;
  for (unsigned n = 0; n < WARP_N; n++) {
    const unsigned along = TRANSPOSED ? n : deep, across = TRANSPOSED ? deep : n;
    const unsigned at = start + along / WIDE * BAND + (8 * across + row) * WIDE + along % WIDE;
    multiply(sums + 4 * n, a, load_matrices<2, TRANSPOSED>(block_memory, at ^ at / 8 % WIDE));
  }
}
template <int LATEST> void await_products_but() {}
template <int COUNT> void await_sums(float*) {}

unsigned opaque(unsigned number) { return number; }

unsigned rounded(float x, bf16 out) { return encode(round_bf16(x), out), out.bits; }
unsigned rounded(float x, f16 out) { return encode(x, out), out.bits; }
unsigned round_pair(float first, float second) { return rounded(first, Element()) | rounded(second, Element()) << 16; }
