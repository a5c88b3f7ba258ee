// What MIOpen's kernels in OpenCL expect of their compiler.
#define PROVIDE static __attribute__((overloadable))

extern __global uint standin_thread[3], standin_block[3], standin_block_size[3], standin_blocks[3], standin_threads[3];
void standin_barrier(void);

#define get_local_id(axis) ((size_t)standin_thread[axis])
#define get_group_id(axis) ((size_t)standin_block[axis])
#define get_local_size(axis) ((size_t)standin_block_size[axis])
#define get_num_groups(axis) ((size_t)standin_blocks[axis])
#define get_global_size(axis) ((size_t)standin_threads[axis])
#define get_global_id(axis) (get_group_id(axis) * get_local_size(axis) + get_local_id(axis))
#define barrier(fences) standin_barrier()

#define FROM_LIBM(name, T) PROVIDE T name(T x) { return __builtin_##name##f(x); }
#define ARITHMETIC(T) \
  PROVIDE T min(T a, T b) { return a < b ? a : b; } \
  PROVIDE T max(T a, T b) { return a > b ? a : b; }
#define REAL(T) \
  ARITHMETIC(T) FROM_LIBM(exp, T) FROM_LIBM(expm1, T) FROM_LIBM(log, T) FROM_LIBM(log1p, T) FROM_LIBM(tanh, T) \
  FROM_LIBM(fabs, T) FROM_LIBM(sqrt, T) FROM_LIBM(floor, T) \
  PROVIDE T pow(T a, T b) { return __builtin_powf(a, b); } \
  PROVIDE T fmin(T a, T b) { return __builtin_fminf(a, b); } \
  PROVIDE T fmax(T a, T b) { return __builtin_fmaxf(a, b); } \
  PROVIDE T mad(T a, T b, T c) { return a * b + c; } \
  PROVIDE T fma(T a, T b, T c) { return a * b + c; }
#define WHOLE(T) \
  ARITHMETIC(T) PROVIDE T mul24(T a, T b) { return a * b; } PROVIDE T mad24(T a, T b, T c) { return a * b + c; }

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
REAL(float) REAL(half) WHOLE(int) WHOLE(uint) ARITHMETIC(long) ARITHMETIC(ulong)

#undef PROVIDE
#undef FROM_LIBM
#undef ARITHMETIC
#undef REAL
#undef WHOLE
