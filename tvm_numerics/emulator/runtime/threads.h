// The launch, and the state of the one cluster of blocks that runs at a time.
// A launch without clusters has clusters of one block.
#pragma once
#include <string>
#include <vector>

#include "clocks.h"
#include "device.h"
#include "fiber.h"

namespace emu {

constexpr unsigned kMaxLanes = 64;

struct Launch {
  int kernel;
  unsigned lanes;
  Dim3 grid, block, cluster;
  size_t dynamic_shared_bytes;
  std::vector<Argument> arguments;
};

struct Block {
  Dim3 index, index_in_cluster;
  unsigned rank;
  unsigned live_threads;
  SharedClock known_at_exit;  // by the threads that have exited
};

enum class State {
  kReady, kInCollective, kConverging, kAtBlockBarrier, kAtClusterWait, kWatching, kExited,
};

struct Thread {
  Fiber fiber;
  Block* block;
  Dim3 index;
  unsigned id, warp, lane;  // id and warp are counted over the cluster
  unsigned line;
  State state;
  const Collective* collective;
  LaneMask partners;
  void* operands;
  bool has_looped;  // since it last converged
  bool only_steps;  // while converging: it does so for a volatile access
  unsigned cluster_arrivals, cluster_waits;
  const char* awaited;  // while watching
  const unsigned* watched;
  unsigned last_seen;
  bool excuses_exited;  // at a block barrier
  SharedClock known;
  // Warp barriers are frequent, so they keep out of the shared clocks.
  Time synced_with_lane[kMaxLanes];
  Time proxy_fenced_at;
};

inline Launch launch;
inline std::vector<Block> blocks;
inline std::vector<Thread> threads;
inline Thread* running = nullptr;
inline Time now = 1;
inline Time cluster_started_at = 1;

inline unsigned volume(Dim3 size) { return size.x * size.y * size.z; }

// "thread (1, 0, 0) of block (2, 0, 0) at line 30"
std::string describe(const Thread& thread, unsigned line);
std::string describe(const Block& block);

}  // namespace emu
