// What the generated kernels use of CUDA. No standard header is included, because compile time is what tests wait for.
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

struct Coordinate { unsigned x; };
extern "C" {
extern Coordinate threadIdx, blockIdx;
void __syncthreads();
int __syncthreads_or(int);
unsigned atomicInc(unsigned* counter, unsigned last);
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);

#define UNARY(name) float name##f(float); double name(double);
UNARY(fabs) UNARY(floor) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf)
float fmaf(float, float, float);
float powf(float, float);
double pow(double, double);
}

#define __uint_as_float(x) __builtin_bit_cast(float, unsigned(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, float(x))
