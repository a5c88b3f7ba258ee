// A kernel's threads, as coroutines on one host thread. Blocks run one after another. x86-64 only.
#include <algorithm>
#include <vector>

#include "standin.h"

extern "C" {
Size standin_thread, standin_block, standin_block_size, standin_blocks, standin_threads;  // what kernels read
void standin_switch(void** from, void* to);
}

asm(R"(
  .text
  .hidden standin_switch
  .globl standin_switch
standin_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

constexpr unsigned MAX_THREADS = 1024, STACK_WORDS = (256 << 10) / 8 + 24, SAVED_REGISTERS = 6;
alignas(16) void* stacks[MAX_THREADS][STACK_WORDS];
struct Thread {
  void* stack;
  Size index;
  bool ended;
  std::vector<void*> place;  // the calls that led to its barrier, outermost first
} threads[MAX_THREADS], *running;
void* scheduler;
void (*body)(const void*);
const void* body_arguments;

void thread_main() {
  body(body_arguments);
  running->ended = true;
  standin_switch(&running->stack, scheduler);
}

void run_block(Size size) {
  unsigned count = 0;
  for (unsigned z = 0; z < size.z; z++)
    for (unsigned y = 0; y < size.y; y++)
      for (unsigned x = 0; x < size.x; x++, count++) {
        void** entry = stacks[count] + STACK_WORDS - 2;  // as aligned as after a call
        *entry = reinterpret_cast<void*>(thread_main);
        std::fill(entry - SAVED_REGISTERS, entry, nullptr);
        threads[count] = {entry - SAVED_REGISTERS, {x, y, z}, false, {}};
      }
  // Those furthest behind in the code go on, since MIOpen's FFT has barriers that only some lanes meet.
  auto is_behind = [](const Thread& a, const Thread& b) { return a.ended != b.ended ? b.ended : a.place < b.place; };
  for (Thread last; !(last = *std::min_element(threads, threads + count, is_behind)).ended;)
    for (running = threads; running < threads + count; running++) {
      if (running->ended || running->place != last.place) continue;
      standin_thread = running->index;
      standin_switch(&scheduler, running->stack);
    }
}

}  // namespace

extern "C" void standin_barrier() {
  running->place.clear();
  for (auto frame = (void**)__builtin_frame_address(0); *frame; frame = (void**)*frame) running->place.push_back(frame[1]);
  std::reverse(running->place.begin(), running->place.end());
  standin_switch(&running->stack, scheduler);
}

void run_grid(void (*kernel)(const void*), const void* arguments, Size all, Size block) {
  body = kernel, body_arguments = arguments, standin_threads = all, standin_block_size = block;
  standin_blocks = {(all.x - 1) / block.x + 1, (all.y - 1) / block.y + 1, (all.z - 1) / block.z + 1};
  Size& at = standin_block;
  for (at.z = 0; at.z < standin_blocks.z; at.z++)
    for (at.y = 0; at.y < standin_blocks.y; at.y++)
      for (at.x = 0; at.x < standin_blocks.x; at.x++)
        run_block({std::min(block.x, all.x - at.x * block.x), std::min(block.y, all.y - at.y * block.y),
                   std::min(block.z, all.z - at.z * block.z)});
}
