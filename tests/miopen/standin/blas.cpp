// The rocBLAS calls that MIOpen makes. Matrices are column-major.
#include <cstdint>
#include <cstring>

#include "standin.h"

long standin_products, standin_products_with_atomics;

namespace {

enum Status { SUCCESS = 0, NOT_IMPLEMENTED = 2, INVALID_POINTER = 3 };
enum Type { HALF = 150, FLOAT = 151, BFLOAT = 168 };
constexpr int AS_IT_IS = 111;
struct Handle { int atomics = 1; };

struct Matrices {
  const void* data;
  Type type;
  int64_t row_step, column_step, batch_step;

  char* at(int64_t batch, int64_t row, int64_t column) const {
    return (char*)data + (batch * batch_step + row * row_step + column * column_step) * (type == FLOAT ? 4 : 2);
  }
  bool fit(int batches, int rows, int columns) const {
    return on_device(data, at(batches - 1, rows - 1, columns - 1) - (char*)data + (type == FLOAT ? 4 : 2));
  }
  float get(int batch, int row, int column) const {
    char* cell = at(batch, row, column);
    if (type == BFLOAT) return __builtin_bit_cast(float, uint32_t(*(uint16_t*)cell) << 16);
    return type == HALF ? float(*(_Float16*)cell) : *(float*)cell;
  }
  void set(int batch, int row, int column, float x) const {
    char* cell = at(batch, row, column);
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    if (type == BFLOAT) *(uint16_t*)cell = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    else if (type == HALF) *(_Float16*)cell = x;
    else *(float*)cell = x;
  }
};

Matrices matrices(const void* data, Type type, int leading, int64_t batch_step, int operation = AS_IT_IS) {
  return operation == AS_IT_IS ? Matrices{data, type, 1, leading, batch_step} : Matrices{data, type, leading, 1, batch_step};
}

// d = alpha a b + beta c
Status multiply(Handle* handle, int batches, int m, int n, int k, float alpha, Matrices a, Matrices b, float beta,
                Matrices c, Matrices d) {
  for (Type type : {a.type, b.type, c.type, d.type})
    if (type != HALF && type != FLOAT && type != BFLOAT) return NOT_IMPLEMENTED;
  if (!batches || !m || !n) return SUCCESS;
  if ((k && !(a.fit(batches, m, k) && b.fit(batches, k, n))) || !d.fit(batches, m, n)) return INVALID_POINTER;
  standin_products++, standin_products_with_atomics += handle->atomics;
  enqueue([=] {
    for (int batch = 0; batch < batches; batch++)
      for (int column = 0; column < n; column++)
        for (int row = 0; row < m; row++) {
          float sum = 0;
          for (int i = 0; i < k; i++) sum += a.get(batch, row, i) * b.get(batch, i, column);
          d.set(batch, row, column, beta ? alpha * sum + beta * c.get(batch, row, column) : alpha * sum);
        }
  });
  return SUCCESS;
}

}  // namespace

extern "C" {

int rocblas_create_handle(Handle** handle) { return *handle = new Handle, SUCCESS; }
int rocblas_destroy_handle(Handle* handle) { return delete handle, SUCCESS; }
int rocblas_set_stream(Handle*, void*) { return SUCCESS; }
int rocblas_get_atomics_mode(Handle* handle, int* mode) { return *mode = handle->atomics, SUCCESS; }
int rocblas_set_atomics_mode(Handle* handle, int mode) { return handle->atomics = mode, SUCCESS; }
int rocblas_gemm_ex3() { return NOT_IMPLEMENTED; }  // for 8-bit floats
int rocblas_gemm_strided_batched_ex3() { return NOT_IMPLEMENTED; }

int rocblas_gemm_strided_batched_ex(Handle* handle, int a_operation, int b_operation, int m, int n, int k,
                                    const float* alpha, const void* a, Type a_type, int a_leading, int64_t a_step,
                                    const void* b, Type b_type, int b_leading, int64_t b_step, const float* beta,
                                    const void* c, Type c_type, int c_leading, int64_t c_step, void* d, Type d_type,
                                    int d_leading, int64_t d_step, int batches, Type compute) {
  if (compute != FLOAT) return NOT_IMPLEMENTED;
  return multiply(handle, batches, m, n, k, *alpha, matrices(a, a_type, a_leading, a_step, a_operation),
                  matrices(b, b_type, b_leading, b_step, b_operation), *beta, matrices(c, c_type, c_leading, c_step),
                  matrices(d, d_type, d_leading, d_step));
}

int rocblas_gemm_ex(Handle* handle, int a_operation, int b_operation, int m, int n, int k, const float* alpha,
                    const void* a, Type a_type, int a_leading, const void* b, Type b_type, int b_leading,
                    const float* beta, const void* c, Type c_type, int c_leading, void* d, Type d_type, int d_leading,
                    Type compute) {
  return rocblas_gemm_strided_batched_ex(handle, a_operation, b_operation, m, n, k, alpha, a, a_type, a_leading, 0, b,
                                         b_type, b_leading, 0, beta, c, c_type, c_leading, 0, d, d_type, d_leading, 0,
                                         1, compute);
}

int rocblas_sgemv(Handle* handle, int operation, int m, int n, const float* alpha, const float* a, int leading,
                  const float* x, int x_step, const float* beta, float* y, int y_step) {
  Matrices out{y, FLOAT, y_step, 0, 0};
  return multiply(handle, 1, operation == AS_IT_IS ? m : n, 1, operation == AS_IT_IS ? n : m, *alpha,
                  matrices(a, FLOAT, leading, 0, operation), {x, FLOAT, x_step, 0, 0}, *beta, out, out);
}

}  // extern "C"
