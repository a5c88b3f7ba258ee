// Runs a kernel's threads as fibers, in a shuffled order, and checks every access that they make.
// Kernels are compiled with the address sanitizer's calls, which end here and not in its library.
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

using Word = unsigned long;
struct Range { Word start, bytes; };
constexpr unsigned THREADS = 256, STACK_BYTES = 256 << 10;

extern "C" { struct Coordinate { unsigned x; } threadIdx, blockIdx; }

static struct Fiber {
  void* context[5];
  void* barrier;  // where it waits, or null once its thread has ended
  unsigned thread;
} fibers[THREADS], scheduler, *current;
alignas(16) static char stacks[THREADS][STACK_BYTES];

static void (*kernel)(const Range*);
static const Range* operands;
static unsigned operand_count;
static Range shared;
static char fault[200];

// Unlike swapcontext, these built-ins make no system call. They may not be in one function.
[[gnu::noipa]] static void jump(Fiber* to) { __builtin_longjmp(to->context, 1); }
[[gnu::noipa]] static void hand_over(Fiber* from, Fiber* to) { if (!__builtin_setjmp(from->context)) jump(to); }

static void serve() {
  for (;;) {
    current->barrier = nullptr;
    hand_over(current, &scheduler);
    kernel(operands);
  }
}

[[gnu::noipa]] static void start(unsigned number) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number], 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  current = fibers + number;
  if (!__builtin_setjmp(scheduler.context)) setcontext(&context);
}

[[gnu::constructor]] static void start_all() { for (unsigned i = 0; i < THREADS; i++) start(i); }

static void resume(Fiber* fiber) {
  current = fiber;
  threadIdx.x = fiber->thread;
  hand_over(&scheduler, fiber);
}

static bool holds(Range range, Word address, Word bytes) {
  return address - range.start < range.bytes && address - range.start + bytes <= range.bytes;
}

[[gnu::noinline]] static void check_memory(Word address, Word bytes, Word alignment, const char* verb) {
  bool inside = holds(shared, address, bytes);
  for (unsigned i = 0; i < operand_count && !inside; i++) inside = holds(operands[i], address, bytes);
  if (inside && address % alignment == 0) return;
  snprintf(fault, sizeof fault, "thread %u of block %u %s %lu bytes at %#lx, which is %s", threadIdx.x, blockIdx.x,
           verb, bytes, address, inside ? "misaligned" : "out of bounds");
  jump(&scheduler);
}

static void check(Word address, Word bytes, Word alignment, const char* verb) {
  if (address - Word(stacks) >= sizeof stacks) check_memory(address, bytes, alignment, verb);
}

// A thread that meets no barrier leaves its fiber to the next, so most kernels run on one stack.
static void run_block(const unsigned* thread_order) {
  memset(reinterpret_cast<void*>(shared.start), 0xff, shared.bytes);
  unsigned waiting = 0;
  for (unsigned i = 0; i < THREADS && !*fault; i++) {
    fibers[waiting].thread = thread_order[i];
    resume(fibers + waiting);
    waiting += current->barrier != nullptr;
  }
  for (unsigned round = 0; waiting && !*fault; round++) {
    for (Fiber& fiber : fibers)
      if (fiber.barrier != fibers[0].barrier) {
        snprintf(fault, sizeof fault, "only some threads of block %u reach a barrier", blockIdx.x);
        return;
      }
    if (!fibers[0].barrier) return;
    for (unsigned i = 0; i < THREADS && !*fault; i++) resume(fibers + (round % 2 ? i : THREADS - 1 - i));
  }
}

extern "C" {
// Gives what went wrong, or an empty string.
const char* launch(void (*entry)(const Range*), const Range* ranges, unsigned count, const Range* shared_memory,
                   const unsigned* block_order, unsigned blocks, const unsigned* thread_order) {
  kernel = entry, operands = ranges, operand_count = count, shared = *shared_memory, *fault = 0;
  for (unsigned i = 0; i < blocks && !*fault; i++) {
    blockIdx.x = block_order[i];
    run_block(thread_order);
  }
  if (*fault) start_all();
  return fault;
}

void __syncthreads() {
  current->barrier = __builtin_return_address(0);
  hand_over(current, &scheduler);
}

int __syncthreads_or(int mine) {
  static bool any;
  current->barrier = __builtin_return_address(0);
  any = false;
  hand_over(current, &scheduler);
  any |= mine;
  hand_over(current, &scheduler);
  const bool result = any;
  hand_over(current, &scheduler);
  return result;
}

unsigned atomicInc(unsigned* counter, unsigned last) {
  check(Word(counter), 4, 4, "counts in");
  unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= ((Word(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

#define HOOKS(n) \
  void __asan_load##n##_noabort(Word address) { check(address, n, n, "reads"); } \
  void __asan_store##n##_noabort(Word address) { check(address, n, n, "writes"); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

// Vectors of more than 16 bytes come here, and so do running reductions, which move a word at a time.
static Word alignment_of(Word address, Word bytes) { return bytes % 16 || holds(shared, address, bytes) ? 1 : 16; }
void __asan_loadN_noabort(Word address, Word bytes) { check(address, bytes, alignment_of(address, bytes), "reads"); }
void __asan_storeN_noabort(Word address, Word bytes) { check(address, bytes, alignment_of(address, bytes), "writes"); }
void __asan_handle_no_return() {}
}
