// The start of every generated kernel. It needs no headers, and no warp size: threads meet in shared memory.
#define DEVICE __device__ __forceinline__
#define INLINE __attribute__((always_inline))
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)

constexpr unsigned THREADS = 256;
constexpr unsigned up(unsigned count, unsigned unit) { return (count + unit - 1) / unit; }

// A kernel may be started before the one ahead of it has ended. All that it does hangs on this number, so nothing,
// not even a load of read-only memory, can be moved ahead of the wait.
DEVICE unsigned block_after_earlier_kernels() {
  unsigned block = blockIdx.x;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : "+r"(block) : : "memory");
#endif
  return block;
}

// Once every block has said so or ended, the next kernel's blocks may take their places.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- 16-bit floats are only stored. In registers they are floats that have been rounded.

struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

DEVICE float round_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.f));
  return __uint_as_float(bits);
#else
  unsigned bits = __float_as_uint(x);
  return __uint_as_float(x != x ? 0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
#endif
}
DEVICE float decode(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE void encode(float x, bf16& out) { out.bits = __float_as_uint(x) >> 16; }

#ifdef __CUDA_ARCH__
DEVICE float decode(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
DEVICE void encode(float x, f16& out) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
#else
DEVICE float decode(f16 x) { return __builtin_bit_cast(_Float16, x); }
DEVICE void encode(float x, f16& out) { out = __builtin_bit_cast(f16, _Float16(x)); }
#endif
DEVICE float round_f16(float x) { f16 y; encode(x, y); return decode(y); }

template <class T> DEVICE T decode(T x) { return x; }
template <class T> DEVICE void encode(T x, T& out) { out = x; }
template <class T> DEVICE T or_zero(bool wanted, T x) { return wanted ? x : T(0); }

// ---- Neighbouring elements move 16 bytes at a time.

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T at[N]; };

template <class T, class R, int N> DEVICE void load(const T* from, R (&to)[N], bool wanted = true) {
  Vector<T, N> v = *reinterpret_cast<const Vector<T, N>*>(from);
  EACH(l, N) to[l] = or_zero(wanted, decode(v.at[l]));
}
template <class T, class R, int N> DEVICE void store(const R (&from)[N], T* to) {
  Vector<T, N> v;
  EACH(l, N) encode(from[l], v.at[l]);
  *reinterpret_cast<Vector<T, N>*>(to) = v;
}
// As words, bfloat16 takes one instruction an element to unpack, and half a one to pack.
template <int N> DEVICE void load(const bf16* from, float (&to)[N], bool wanted = true) {
  unsigned words[N / 2];
  load(reinterpret_cast<const unsigned*>(from), words, wanted);
  EACH(l, N) to[l] = __uint_as_float(l % 2 ? words[l / 2] & 0xffff0000u : words[l / 2] << 16);
}
template <int N> DEVICE void store(const float (&from)[N], bf16* to) {
  unsigned words[N / 2];
  EACH(l, N / 2) words[l] = __byte_perm(__float_as_uint(from[2 * l]), __float_as_uint(from[2 * l + 1]), 0x7632);
  store(words, reinterpret_cast<unsigned*>(to));
}
template <int N> DEVICE void round_and_store(const float (&from)[N], bf16* to) {
#if __CUDA_ARCH__ >= 800
  unsigned words[N / 2];
  EACH(l, N / 2) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[l]) : "f"(from[2 * l + 1]), "f"(from[2 * l]));
  store(words, reinterpret_cast<unsigned*>(to));
#else
  float rounded[N];
  EACH(l, N) rounded[l] = round_bf16(from[l]);
  store(rounded, to);
#endif
}

// ---- Scalar functions that C++ lacks, or that would hide NaN there.

template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE float maximum(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
DEVICE float minimum(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#endif

#ifdef __CUDA_ARCH__
DEVICE float quick_exp(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.442695041f)); return y; }
DEVICE float quick_inverse(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
#else
DEVICE float quick_exp(float x) { return expf(x); }
DEVICE float quick_inverse(float x) { return 1 / x; }
#endif
// Abramowitz and Stegun's 7.1.26 is off by 2e-7, which is too much of a small result. There two terms of the series serve.
DEVICE float quick_erf(float x) {
  const float square = x * x, t = quick_inverse(1 + 0.3275911f * fabsf(x));
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float far = __uint_as_float(__float_as_uint(1 - tail * quick_exp(-square)) | (__float_as_uint(x) & 0x80000000u));
  return square < 0.005f ? x * (1.128379167f - 0.376126389f * square) : far;
}

// The same bits as a division, which is slow on zeros. It holds where nothing overflows or underflows (Markstein).
DEVICE float divide_whole(float x, float divisor) {
  const float inverse = 1 / divisor, rough = x * inverse;
  return fmaf(fmaf(-rough, divisor, x), inverse, rough);
}

DEVICE unsigned mix(unsigned x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// ---- Loops.

// Calls body(i) for i = start, start + STEP, ... below END. Constant trips let the loads of several go out together.
template <unsigned END, unsigned STEP, int UNROLL, class Body> DEVICE void sweep(unsigned start, Body body) {
#pragma unroll UNROLL
  for (int trip = 0; trip < int(END / STEP); trip++) body(start + trip * STEP);
  if constexpr (END % STEP != 0)
    if (start < END % STEP) body(start + END / STEP * STEP);
}

// The same for TRIPS trips from below END. Blocks that take consecutive stretches go through memory in order, which the cache likes.
template <unsigned END, unsigned STEP, unsigned TRIPS, int UNROLL, class Body> DEVICE void stretch(unsigned start, Body body) {
  if (TRIPS == 1 || END % (STEP * TRIPS) == 0 || start + (TRIPS - 1) * STEP < END) return sweep<TRIPS * STEP, STEP, UNROLL>(start, body);
#pragma unroll 1
  for (; start < END; start += STEP) body(start);
}
