// What kernels in HIP expect of their compiler. Ours need no standard header, which keeps them quick to build.
#define __global__ __attribute__((section("entries")))  // compile.py looks for this
#define __device__
#define __host__
#define __shared__ static  // only one block exists at a time
#define __forceinline__ inline
#define __launch_bounds__(...)

struct StandinSize { unsigned x, y, z; };
extern "C" StandinSize threadIdx asm("standin_thread"), blockIdx asm("standin_block");
extern "C" StandinSize blockDim asm("standin_block_size"), gridDim asm("standin_blocks");
extern "C" void __syncthreads() asm("standin_barrier");

#ifdef OUR_KERNEL

#define __noinline__
#define BOTH_WIDTHS(name) extern "C" float name##f(float); extern "C" double name(double);
BOTH_WIDTHS(fabs) BOTH_WIDTHS(floor) BOTH_WIDTHS(sqrt) BOTH_WIDTHS(exp) BOTH_WIDTHS(expm1) BOTH_WIDTHS(log)
BOTH_WIDTHS(log1p) BOTH_WIDTHS(sin) BOTH_WIDTHS(cos) BOTH_WIDTHS(tanh) BOTH_WIDTHS(erf)
extern "C" float fmaf(float, float, float);
extern "C" float powf(float, float);
extern "C" double pow(double, double);
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __syncthreads_or(int mine) {
  static bool any;
  __syncthreads(), any = false;
  __syncthreads(), any |= mine;
  return __syncthreads(), any;
}
inline unsigned atomicInc(unsigned* counter, unsigned last) {
  unsigned before = *counter;
  *counter = before < last ? before + 1 : 0;
  return before;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned words[] = {low, high}, result;
  for (int i = 0; i < 4; i++) ((char*)&result)[i] = ((char*)words)[selector >> 4 * i & 7];
  return result;
}

#else

#define CK_USE_AMD_BUFFER_ADDRESSING 0  // plain loads and stores

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include <type_traits>

struct ushort2 { ushort x, y; };
inline ushort2 make_ushort2(ushort x, ushort y) { return {x, y}; }
using half = _Float16;
using __half = _Float16;
using hip_bfloat16 = __bf16;
inline float __half2float(half x) { return x; }
inline half __float2half(float x) { return x; }
inline half __habs(half x) { return fabsf(x); }
inline half hsqrt(half x) { return sqrtf(x); }
inline bool __hisnan(half x) { return x != x; }

// For MIOpen's reductions. A wavefront's threads meet at barriers.
constexpr unsigned warpSize = 64;
template <class T> T __shfl_down(T value, unsigned distance, int = warpSize) {
  static T offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x + (threadIdx.x % warpSize + distance < warpSize ? distance : 0)];
  __syncthreads();
  return value;
}
inline int __all(int always_one) { return __syncthreads(), always_one; }
template <class T> T atomicAdd(T* to, T x) { T before = *to; return *to += x, before; }

#endif
