#include "threads.h"

#include <unistd.h>

#include <cstdarg>
#include <cstdio>

namespace emu {

static std::string describe(Dim3 index) {
  char text[48];
  std::snprintf(text, sizeof text, "(%u, %u, %u)", index.x, index.y, index.z);
  return text;
}

std::string describe(const Block& block) { return "block " + describe(block.index); }

std::string describe(const Thread& thread, unsigned line) {
  std::string who = "thread " + describe(thread.index) + " of " + describe(*thread.block);
  return line ? who + " at line " + std::to_string(line) : who;
}

void fail(const char* format, ...) {
  std::fflush(stdout);
  if (running) std::fprintf(stderr, "%s: ", describe(*running, running->line).c_str());
  va_list values;
  va_start(values, format);
  std::vfprintf(stderr, format, values);
  va_end(values);
  _exit(1);
}

void at_line(unsigned line) {
  running->has_looped |= line < running->line;
  running->line = line;
}

Dim3 thread_index() { return running->index; }
Dim3 block_index() { return running->block->index; }
Dim3 index_in_cluster() { return running->block->index_in_cluster; }
Dim3 block_size() { return launch.block; }
Dim3 grid_size() { return launch.grid; }
Dim3 cluster_size() { return launch.cluster; }
unsigned lane_index() { return running->lane; }
unsigned rank_in_cluster() { return running->block->rank; }

}  // namespace emu
