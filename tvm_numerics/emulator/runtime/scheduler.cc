#include "scheduler.h"

#include <algorithm>
#include <set>

#include "memory.h"
#include "races.h"
#include "threads.h"

namespace emu {
namespace {

struct Span {
  Thread *first, *last;
  Thread* begin() const { return first; }
  Thread* end() const { return last; }
};

Span threads_of(const Block& block) {
  Thread* first = &threads[block.rank * volume(launch.block)];
  return {first, first + volume(launch.block)};
}

bool has_lane(LaneMask lanes, unsigned lane) { return lanes >> lane & 1; }

Dim3 unflatten(uint64_t index, Dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y),
          unsigned(index / size.x / size.y)};
}

void wait_as(State state) {
  settle_overwrites();
  running->state = state;
  running->fiber.suspend();
}

void thread_main() {
  call_kernel(launch.kernel, launch.arguments.data());
  drop_async_copies();
  Block& block = *running->block;
  block.known_at_exit = joined(block.known_at_exit, running->known);
  if (--block.live_threads == 0) check_block_exit(block);
  wait_as(State::kExited);
}

// A lane of the warp that keeps `waiter` from performing its collective, if there is one.
const Thread* missing_partner(Span warp, const Thread& waiter) {
  bool whole = waiter.collective->needs_whole_warp;
  for (const Thread& other : warp) {
    if (!has_lane(waiter.partners, other.lane)) continue;
    if (other.state == State::kExited && !whole) continue;
    if (other.state != State::kInCollective || other.collective != waiter.collective ||
        other.partners != waiter.partners || (whole && other.line != waiter.line)) {
      return &other;
    }
  }
  return nullptr;
}

bool release_collectives(Span warp) {
  bool released = false;
  for (Thread& waiter : warp) {
    if (waiter.state != State::kInCollective || missing_partner(warp, waiter)) continue;
    running = &waiter;
    if (waiter.collective->needs_whole_warp && warp.last - warp.first < long(launch.lanes)) {
      fail("%s needs %u lanes, but the warp has %td", waiter.collective->name, launch.lanes,
           warp.last - warp.first);
    }
    void* operands[kMaxLanes] = {};
    for (Thread& other : warp) {
      if (!has_lane(waiter.partners, other.lane) || other.state == State::kExited) continue;
      operands[other.lane] = other.operands;
      other.state = State::kReady;
    }
    waiter.collective->apply(operands);
    released = true;
  }
  return released;
}

// The lanes at the earliest line go first, so that they can catch up with those past a branch.
// But lanes that have gone round a loop wait for a volatile access, which may end the turn before.
unsigned line_that_is_behind(Span warp) {
  const Thread *earliest = nullptr, *stepping = nullptr;
  for (const Thread& thread : warp) {
    if (thread.state != State::kConverging) continue;
    if (!earliest || thread.line < earliest->line) earliest = &thread;
    if (thread.only_steps && (!stepping || thread.line < stepping->line)) stepping = &thread;
  }
  if (!earliest) return 0;
  return (stepping && earliest->has_looped ? stepping : earliest)->line;
}

bool release_converging(Span warp) {
  unsigned line = line_that_is_behind(warp);
  LaneMask lanes = 0;
  for (const Thread& thread : warp) {
    if (thread.state == State::kConverging && thread.line == line) {
      lanes |= LaneMask{1} << thread.lane;
    }
  }
  for (Thread& thread : warp) {
    if (!has_lane(lanes, thread.lane)) continue;
    thread.partners = lanes;
    thread.state = State::kReady;
  }
  return lanes;
}

bool can_run(const Thread& thread) {
  return thread.state == State::kReady ||
         (thread.state == State::kWatching && *thread.watched != thread.last_seen);
}

void run_warp(Span warp) {
  do {
    for (Thread& thread : warp) {
      if (!can_run(thread)) continue;
      thread.state = State::kReady;
      running = &thread;
      thread.fiber.resume();
    }
  } while (release_collectives(warp) || release_converging(warp));
}

Span warp_from(Thread* first) {
  return {first, std::min(first + launch.lanes, threads_of(*first->block).last)};
}

const Thread* missing_at_block_barrier(const Thread& waiter) {
  for (const Thread& other : threads_of(*waiter.block)) {
    if (other.state == State::kExited && waiter.excuses_exited) continue;
    if (other.state != State::kAtBlockBarrier || other.line != waiter.line) return &other;
  }
  return nullptr;
}

void release_block_barrier(Block& block) {
  Span all = threads_of(block);
  auto waits = [](const Thread& thread) { return thread.state == State::kAtBlockBarrier; };
  Thread* first = std::find_if(all.first, all.last, waits);
  if (first == all.last || missing_at_block_barrier(*first)) return;
  Arrivals arrivals;
  for (Thread& thread : all) {
    if (waits(thread)) arrivals.add(thread);
  }
  for (Thread& thread : all) {
    if (!waits(thread)) continue;
    thread.known = arrivals.clock();
    thread.state = State::kReady;
  }
}

// A thread may arrive for the next phase before another has left this one, but not for a third.
Arrivals cluster_phases[2];

const Thread& last_to_arrive_in_cluster() {
  auto arrivals = [](const Thread& thread) {
    return thread.state == State::kExited ? ~0u : thread.cluster_arrivals;
  };
  return *std::min_element(threads.begin(), threads.end(),
                           [&](auto& a, auto& b) { return arrivals(a) < arrivals(b); });
}

void release_cluster_waits() {
  unsigned completed = last_to_arrive_in_cluster().cluster_arrivals;
  for (Thread& thread : threads) {
    if (thread.state != State::kAtClusterWait || thread.cluster_waits >= completed) continue;
    learn(thread, cluster_phases[thread.cluster_waits++ % 2].clock());
    thread.state = State::kReady;
  }
}

const char* awaited(const Thread& thread) {
  if (thread.state == State::kInCollective) return thread.collective->name;
  if (thread.state == State::kWatching) return thread.awaited;
  return thread.state == State::kAtBlockBarrier ? "a block barrier" : "a cluster barrier";
}

// Nobody in particular owes the arrival, so the report has a thread from each line that is stuck.
[[noreturn]] void report_endless_wait(Thread& waiter) {
  std::set<unsigned> lines = {waiter.line};
  std::string others;
  for (const Thread& other : threads) {
    if (other.state == State::kExited || !lines.insert(other.line).second) continue;
    others += "; " + describe(other, other.line) + " waits for " + awaited(other);
  }
  fail("deadlock: waits for %s that no thread can complete%s", waiter.awaited, others.c_str());
}

[[noreturn]] void report_deadlock(Thread& waiter) {
  running = &waiter;
  if (waiter.state == State::kWatching) report_endless_wait(waiter);
  const Thread* missing = &last_to_arrive_in_cluster();
  if (waiter.state == State::kAtBlockBarrier) missing = missing_at_block_barrier(waiter);
  if (waiter.state == State::kInCollective) {
    missing = missing_partner(warp_from(&waiter - waiter.lane), waiter);
  }
  if (missing->state == State::kExited) {
    fail("not all threads reach %s: %s has exited", awaited(waiter), describe(*missing, 0).c_str());
  }
  fail("not all threads reach %s: %s waits for %s instead", awaited(waiter),
       describe(*missing, missing->line).c_str(), awaited(*missing));
}

void start_cluster(Dim3 position) {
  cluster_started_at = ++now;
  unsigned warps_per_block = (volume(launch.block) + launch.lanes - 1) / launch.lanes;
  for (unsigned rank = 0; rank < blocks.size(); ++rank) {
    Dim3 size = launch.cluster, within = unflatten(rank, size);
    Dim3 index = {position.x * size.x + within.x, position.y * size.y + within.y,
                  position.z * size.z + within.z};
    blocks[rank] = {index, within, rank, volume(launch.block), nullptr};
    unsigned number = 0;
    for (Thread& thread : threads_of(blocks[rank])) {
      thread.block = &blocks[rank];
      thread.index = unflatten(number, launch.block);
      thread.id = &thread - threads.data();
      thread.warp = rank * warps_per_block + number / launch.lanes;
      thread.lane = number++ % launch.lanes;
      thread.line = thread.cluster_arrivals = thread.cluster_waits = 0;
      thread.state = State::kReady;
      thread.has_looped = false;
      thread.known = nullptr;
      thread.fiber.reset(thread_main);
    }
  }
  reset_shared_memory();
}

void run_cluster() {
  while (std::any_of(threads.begin(), threads.end(), can_run)) {
    for (Block& block : blocks) {
      Span all = threads_of(block);
      for (Thread* first = all.first; first < all.last; first = warp_from(first).last) {
        run_warp(warp_from(first));
      }
      release_block_barrier(block);
    }
    release_cluster_waits();
  }
  for (Thread& thread : threads) {
    if (thread.state != State::kExited) report_deadlock(thread);
  }
}

// Each lane learns of all that any of them has done or had learnt of.
void order_lanes(void* const* members) {
  Time known[kMaxLanes] = {};
  SharedClock clock;
  ++now;
  for (unsigned lane = 0; lane < launch.lanes; ++lane) {
    auto* member = static_cast<Thread*>(members[lane]);
    if (!member) continue;
    member->synced_with_lane[lane] = now;
    if (member->known != clock) clock = joined(clock, member->known);
    for (unsigned other = 0; other < launch.lanes; ++other) {
      known[other] = std::max(known[other], member->synced_with_lane[other]);
    }
  }
  for (unsigned lane = 0; lane < launch.lanes; ++lane) {
    auto* member = static_cast<Thread*>(members[lane]);
    if (!member) continue;
    std::copy_n(known, launch.lanes, member->synced_with_lane);
    member->known = clock;
  }
}

struct Shuffle {
  uint64_t sent, received;
  unsigned source_lane;
};

void exchange(void* const* operands) {
  for (unsigned lane = 0; lane < launch.lanes; ++lane) {
    auto* own = static_cast<Shuffle*>(operands[lane]);
    if (!own) continue;
    auto* source = static_cast<Shuffle*>(operands[own->source_lane % launch.lanes]);
    own->received = source ? source->sent : ~uint64_t{0};
  }
}

}  // namespace

void run_launch() {
  blocks.resize(volume(launch.cluster));
  threads.resize(blocks.size() * volume(launch.block));
  Dim3 clusters = {launch.grid.x / launch.cluster.x, launch.grid.y / launch.cluster.y,
                   launch.grid.z / launch.cluster.z};
  for (uint64_t i = 0; i < uint64_t{clusters.x} * clusters.y * clusters.z; ++i) {
    start_cluster(unflatten(i, clusters));
    run_cluster();
  }
  running = nullptr;
}

void perform(const Collective& collective, LaneMask lanes, void* operands) {
  if (!has_lane(lanes, running->lane)) {
    fail("the mask %#llx of %s leaves out the lane itself", (unsigned long long)lanes,
         collective.name);
  }
  running->collective = &collective;
  running->partners = lanes;
  running->operands = operands;
  wait_as(State::kInCollective);
}

uint64_t shuffle(LaneMask lanes, uint64_t bits, unsigned source_lane) {
  static const Collective kShuffle = {"a warp shuffle", false, exchange};
  Shuffle own = {bits, 0, source_lane};
  perform(kShuffle, lanes, &own);
  return own.received;
}

LaneMask converge() {
  wait_as(State::kConverging);
  running->has_looped = false;
  return running->partners;
}

void step_together() {
  running->only_steps = true;
  LaneMask lanes = converge();
  running->only_steps = false;
  sync_warp(lanes);
}

void sync_warp(LaneMask lanes) {
  static const Collective kBarrier = {"a warp barrier", false, order_lanes};
  perform(kBarrier, lanes, running);
}

void sync_block() {
  running->excuses_exited = false;
  wait_as(State::kAtBlockBarrier);
}

void sync_live_threads() {
  running->excuses_exited = true;
  wait_as(State::kAtBlockBarrier);
}

void wait_for_change(const unsigned& counter, const char* what) {
  running->awaited = what;
  running->watched = &counter;
  running->last_seen = counter;
  wait_as(State::kWatching);
}

void arrive_cluster() {
  cluster_phases[running->cluster_arrivals % 2].add(*running);
  if (running->cluster_arrivals++ != running->cluster_waits) {
    fail("arrives at the cluster barrier twice without waiting in between");
  }
}

void wait_cluster() {
  if (running->cluster_arrivals == running->cluster_waits) {
    fail("waits at the cluster barrier without having arrived");
  }
  wait_as(State::kAtClusterWait);
}

}  // namespace emu
