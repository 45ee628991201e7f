#include "workspace.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "scratch.h"

namespace polyshape {
namespace {

// A block that has been too large or unused for this long is freed when a run ends.
constexpr std::chrono::seconds kKept{30};
constexpr int64_t kAlignment = 64;

struct Registry {
  std::mutex mutex;
  std::unordered_map<int32_t, std::unique_ptr<Workspace>> waiting;
  std::vector<std::unique_ptr<Workspace>> idle;
  int32_t last_ticket = 0;
};

// Never destroyed: XLA's threads may still run while the process ends.
Registry& TheRegistry() {
  static Registry* registry = new Registry;
  return *registry;
}

}  // namespace

std::unique_ptr<Workspace> Workspace::Take(int32_t ticket) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  if (ticket != 0) {
    auto found = registry.waiting.extract(ticket);
    Require(!found.empty(), "its workspace is missing");
    return std::move(found.mapped());
  }
  if (registry.idle.empty()) return std::make_unique<Workspace>();
  std::unique_ptr<Workspace> workspace = std::move(registry.idle.back());
  registry.idle.pop_back();
  return workspace;
}

int32_t Workspace::HandOn(std::unique_ptr<Workspace> workspace) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  do {
    registry.last_ticket = registry.last_ticket % INT32_MAX + 1;
  } while (registry.waiting.count(registry.last_ticket));
  registry.waiting[registry.last_ticket] = std::move(workspace);
  return registry.last_ticket;
}

void Workspace::Finish(std::unique_ptr<Workspace> workspace) {
  while (!workspace->arrays_.empty()) workspace->Drop(workspace->arrays_.begin()->first);
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  registry.idle.push_back(std::move(workspace));
  auto is_stale = [now = Clock::now()](const Block& block) { return now - block.needed > kKept; };
  for (const std::unique_ptr<Workspace>& each : registry.idle) {
    std::vector<Block>& blocks = each->free_;
    blocks.erase(std::remove_if(blocks.begin(), blocks.end(), is_stale), blocks.end());
  }
}

void Workspace::Trim() {
  const std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().idle.clear();
}

// The smallest free block that will do, and of equal ones the last, which is likely in the cache.
// Failing that the largest is replaced, so that there are no more blocks than arrays at one time.
Workspace::Block Workspace::Allocate(int64_t bytes) {
  auto rank = [&](const Block& block) {
    return std::pair(block.bytes < bytes, std::abs(block.bytes - bytes));
  };
  const auto best =
      std::min_element(free_.rbegin(), free_.rend(),
                       [&](const Block& a, const Block& b) { return rank(a) < rank(b); });
  Block block;
  if (best != free_.rend()) {
    block = std::move(*best);
    free_.erase(best.base() - 1);
  }
  if (block.bytes < bytes) {
    block = {};
    // Pages cost nothing until they are used, and sizes that creep up should not renew it each
    // time.
    block.bytes = RoundUp(bytes + bytes / 2, kAlignment);
    block.memory = {std::aligned_alloc(kAlignment, block.bytes), std::free};
    if (!block.memory) throw std::bad_alloc();
  }
  if (2 * bytes >= block.bytes) block.needed = Clock::now();
  return block;
}

Buffer Workspace::Make(const Made& made, Sizes sizes) {
  Require(!arrays_.count(made.name), "its plan makes an array twice");
  Array array;
  array.type = made.type;
  array.rank = made.dims.size();
  array.lanes = sizes.lanes;
  array.lane_starts = {0};
  for (int64_t number = 0; number < sizes.lanes; ++number) {
    int64_t elements = !sizes.IsIdle(number);
    for (Number size : made.dims) {
      array.dims.push_back(sizes.IsIdle(number) ? 0 : Lane{sizes, number}(size));
      elements = Times(elements, array.dims.back());
    }
    array.lane_starts.push_back(Times(array.lane_starts.back() + elements, 1));
  }
  // An idle lane's array of no axes would seem to have an element, so there is room for one more.
  array.block = Allocate((array.lane_starts.back() + 1) * SizeOf(made.type));
  arrays_[made.name] = std::move(array);
  return Find(made.name, sizes);
}

Buffer Workspace::Find(int64_t name, Sizes sizes) const {
  const auto found = arrays_.find(name);
  Require(found != arrays_.end(), "an operand is not in the workspace");
  const Array& array = found->second;
  // What a call of one lane made, all lanes share.
  Require(array.lanes == 1 || array.lanes == sizes.lanes, "an operand has the wrong rank");
  return {array.block.memory.get(), array.type, array.dims.data(), array.rank,
          array.lanes == 1 ? nullptr : array.lane_starts.data()};
}

void Workspace::Drop(int64_t name) {
  if (auto found = arrays_.extract(name)) free_.push_back(std::move(found.mapped().block));
}

}  // namespace polyshape
