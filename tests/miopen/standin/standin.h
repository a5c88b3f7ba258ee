// What the parts of the stand-in share.
#pragma once
#include <functional>

// Work runs in order, and as late as it may: only once the host waits for something.
void enqueue(std::function<void()> work);
bool on_device(const void* pointer, size_t bytes);

struct Size { unsigned x, y, z; };
// `threads` is the whole grid's. Its last block along an axis may be partial, as in OpenCL.
void run_grid(void (*kernel)(const void*), const void* arguments, Size threads, Size block);

// For tests, which ask whether MIOpen did the work.
extern "C" { extern long standin_miopen_kernels, standin_products, standin_products_with_atomics; }
