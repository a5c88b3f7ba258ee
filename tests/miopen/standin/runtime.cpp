// The HIP calls that MIOpen and our backend make, on the CPU. HIP's own header checks their signatures.
#include <dlfcn.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "standin.h"

using Clock = std::chrono::steady_clock;
struct ihipEvent_t { std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>(); };
struct ihipStream_t {};
long standin_miopen_kernels;

namespace {

constexpr size_t MEMORY = size_t(4) << 30, LONGEST_QUEUE = 4096;
constexpr int PROCESSORS = 8, WAVEFRONT = 64, SHARED_BYTES = 64 << 10;

using Blocks = std::map<const char*, size_t>;
struct Device {
  std::recursive_mutex mutex;
  std::deque<std::function<void()>> queue;
  Blocks memory, pinned;
  std::set<hipStream_t> streams{nullptr};
  size_t used = 0;
}& device = *new Device;  // never destroyed, since MIOpen still calls at exit
#define TURN std::lock_guard turn(device.mutex)
#define TURN_ON(stream) TURN; if (!device.streams.count(stream)) return hipErrorInvalidHandle

hipError_t finish() {
  TURN;
  for (; !device.queue.empty(); device.queue.pop_front()) device.queue.front()();
  return hipSuccess;
}

bool within(const Blocks& blocks, const void* pointer, size_t bytes) {
  auto start = static_cast<const char*>(pointer);
  auto block = blocks.upper_bound(start);
  return block != blocks.begin() && (--block, start + bytes <= block->first + block->second);
}

// New memory is NaN in every float type.
hipError_t allocate(Blocks& blocks, void** pointer, size_t bytes) {
  TURN;
  *pointer = nullptr;
  if (bytes > MEMORY - device.used) return hipErrorOutOfMemory;
  if (!bytes) return hipSuccess;
  if (posix_memalign(pointer, 256, bytes)) return hipErrorOutOfMemory;
  blocks[static_cast<char*>(memset(*pointer, 0xff, bytes))] = bytes;
  device.used += bytes;
  return hipSuccess;
}

hipError_t release(Blocks& blocks, void* pointer) {
  TURN;
  auto block = blocks.find(static_cast<char*>(pointer));
  if (block == blocks.end()) return pointer ? hipErrorInvalidValue : hipSuccess;
  finish();
  device.used -= block->second;
  blocks.erase(block);
  free(pointer);
  return hipSuccess;
}

hipError_t launch(hipFunction_t function, Size threads, Size block, size_t shared, hipStream_t stream, void** extra) {
  TURN_ON(stream);
  if (shared || !extra) return hipErrorNotSupported;
  if (extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != HIP_LAUNCH_PARAM_END)
    return hipErrorInvalidValue;
  size_t block_threads = size_t(block.x) * block.y * block.z, bytes = *static_cast<size_t*>(extra[3]);
  if (!threads.x || !threads.y || !threads.z || !block_threads || block_threads > 1024 || bytes > 4096)
    return hipErrorInvalidConfiguration;
  std::string arguments(static_cast<char*>(extra[1]), bytes);
  enqueue([=] { run_grid(reinterpret_cast<void (*)(const void*)>(function), arguments.data(), threads, block); });
  return hipSuccess;
}

}  // namespace

void enqueue(std::function<void()> work) {
  TURN;
  device.queue.push_back(std::move(work));
  if (device.queue.size() > LONGEST_QUEUE) finish();
}

bool on_device(const void* pointer, size_t bytes) {
  TURN;
  return within(device.memory, pointer, bytes);
}

extern "C" {

// Debian's MIOpen compiles its kernels by starting clang through popen. Ours takes its place.
FILE* popen(const char* command, const char* mode) {
  std::string line = command;
  if (size_t name = line.find("/clang"); name != line.npos && line.find("miopen") != line.npos) {
    size_t start = line.rfind(' ', name) + 1;
    line.replace(start, line.find(' ', name) - start, "\"$ROCM_PATH/bin/compile\"");
  }
  return reinterpret_cast<decltype(&popen)>(dlsym(RTLD_NEXT, "popen"))(line.c_str(), mode);
}

// ---- The device

hipError_t hipInit(unsigned) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t) { return "refused by the stand-in"; }
hipError_t hipRuntimeGetVersion(int* version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = 1, hipSuccess; }
hipError_t hipGetDevice(int* number) { return *number = 0, hipSuccess; }
hipError_t hipSetDevice(int number) { return number ? hipErrorInvalidDevice : hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {};
  strcpy(properties->name, "CPU stand-in");
  strcpy(properties->gcnArchName, "gfx90a:sramecc+:xnack-");
  properties->multiProcessorCount = PROCESSORS;
  properties->warpSize = WAVEFRONT;
  properties->totalGlobalMem = MEMORY;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  const std::map<hipDeviceAttribute_t, int> known{
      {hipDeviceAttributeMultiprocessorCount, PROCESSORS}, {hipDeviceAttributeWarpSize, WAVEFRONT},
      {hipDeviceAttributeMaxSharedMemoryPerBlock, SHARED_BYTES}, {hipDeviceAttributeMaxGridDimX, INT32_MAX},
      {hipDeviceAttributeCooperativeLaunch, 0}};
  return known.count(attribute) ? (*value = known.at(attribute), hipSuccess) : hipErrorNotSupported;
}

// ---- Memory

hipError_t hipMalloc(void** pointer, size_t bytes) { return allocate(device.memory, pointer, bytes); }
hipError_t hipFree(void* pointer) { return release(device.memory, pointer); }
hipError_t hipHostMalloc(void** pointer, size_t bytes, unsigned) { return allocate(device.pinned, pointer, bytes); }
hipError_t hipHostFree(void* pointer) { return release(device.pinned, pointer); }
hipError_t hipDeviceTotalMem(size_t* total, hipDevice_t) { return *total = MEMORY, hipSuccess; }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return *free = MEMORY - device.used, *total = MEMORY, hipSuccess; }

hipError_t hipMemPtrGetInfo(void* pointer, size_t* bytes) {
  TURN;
  auto block = device.memory.find(static_cast<char*>(pointer));
  return block == device.memory.end() ? hipErrorInvalidValue : (*bytes = block->second, hipSuccess);
}

hipError_t hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t stream) {
  TURN_ON(stream);
  if (!on_device(to, bytes)) return hipErrorInvalidValue;
  enqueue([=] { memset(to, byte, bytes); });
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  TURN_ON(stream);
  if (on_device(to, bytes) != (kind != hipMemcpyDeviceToHost) || on_device(from, bytes) != (kind != hipMemcpyHostToDevice))
    return hipErrorInvalidValue;
  if (kind == hipMemcpyHostToDevice && !within(device.pinned, from, bytes))  // HIP reads pageable memory at once
    enqueue([to, staged = std::string(static_cast<const char*>(from), bytes)] { staged.copy((char*)to, staged.size()); });
  else
    enqueue([=] { memmove(to, from, bytes); });
  return hipSuccess;
}

hipError_t hipMemcpyWithStream(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  hipError_t status = hipMemcpyAsync(to, from, bytes, kind, stream);
  return status ? status : finish();
}

hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind kind) {
  return hipMemcpyWithStream(to, from, bytes, kind, nullptr);
}

// ---- Streams, which all feed one queue, and events

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  TURN;
  device.streams.insert(*stream = new ihipStream_t);
  return hipSuccess;
}
hipError_t hipStreamCreate(hipStream_t* stream) { return hipStreamCreateWithFlags(stream, 0); }
hipError_t hipStreamDestroy(hipStream_t stream) { TURN_ON(stream); return device.streams.erase(stream), finish(); }
hipError_t hipStreamSynchronize(hipStream_t stream) { TURN_ON(stream); return finish(); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t, unsigned) { TURN_ON(stream); return hipSuccess; }

hipError_t hipEventCreate(hipEvent_t* event) { return *event = new ihipEvent_t, hipSuccess; }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return hipEventCreate(event); }
hipError_t hipEventDestroy(hipEvent_t event) { return delete event, hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return finish(); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  TURN_ON(stream);
  enqueue([time = event->time] { *time = Clock::now(); });
  return hipSuccess;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  finish();
  *milliseconds = std::chrono::duration<float, std::milli>(*stop->time - *start->time).count();
  return hipSuccess;
}

// ---- Kernels. A code object is a host library, with `enter_NAME(arguments)` for each.

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  auto header = static_cast<const Elf64_Ehdr*>(image);
  if (memcmp(image, ELFMAG, SELFMAG) || header->e_machine != EM_X86_64) return hipErrorInvalidImage;
  ssize_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;  // the linker puts that table last
  std::string path = getenv("ROCM_PATH") + std::string("/module-XXXXXX");
  int file = mkstemp(path.data());
  *module = write(file, image, bytes) == bytes ? static_cast<hipModule_t>(dlopen(path.c_str(), RTLD_NOW)) : nullptr;
  if (!*module) fprintf(stderr, "The stand-in cannot load a kernel: %s\n", dlerror());
  close(file);
  unlink(path.c_str());
  return *module ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleLoad(hipModule_t* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::vector<char> image(std::istreambuf_iterator<char>(file), {});
  return image.empty() ? hipErrorFileNotFound : hipModuleLoadData(module, image.data());
}

hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = static_cast<hipFunction_t>(dlsym(module, ("enter_" + std::string(name)).c_str()));
  return *function ? hipSuccess : hipErrorNotFound;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y,
                                 unsigned z, unsigned shared, hipStream_t stream, void**, void** extra) {
  return launch(function, {gx * x, gy * y, gz * z}, {x, y, z}, shared, stream, extra);
}

// MIOpen's way, which counts the grid in threads.
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y,
                                    unsigned z, size_t shared, hipStream_t stream, void**, void** extra,
                                    hipEvent_t start, hipEvent_t stop, unsigned) {
  standin_miopen_kernels++;
  if (start) (void)hipEventRecord(start, stream);
  hipError_t status = launch(function, {gx, gy, gz}, {x, y, z}, shared, stream, extra);
  return status || !stop ? status : hipEventRecord(stop, stream);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                            unsigned, hipStream_t, void**) {
  return hipErrorNotSupported;
}

}  // extern "C"
