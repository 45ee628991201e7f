#include "kernel.h"

#include <algorithm>

#include "tasks.h"
#include "workspace.h"

namespace polyshape {
namespace {

// A further thread is woken for each so many multiply-adds.
constexpr double kWorkPerThread = 400e3;

void RunPlans(const std::vector<Plan>& plans, const std::vector<Buffer>& buffers, Sizes sizes,
              const Pool& pool) {
  std::vector<Tasks> all;
  std::vector<int64_t> firsts;
  int64_t count = 0;
  double work = 0;
  for (const Plan& plan : plans) {
    for (Binding& binding : Bind(plan, buffers, sizes)) {
      const Tasks& tasks = all.emplace_back(std::move(binding));
      firsts.push_back(count);
      count += tasks.count();
      work += tasks.work();
    }
  }
  const int64_t threads = std::min<double>(work / kWorkPerThread, pool.threads);
  RunTasks(pool, threads, count, [&](int64_t number, Scratch& scratch) {
    const size_t i = std::upper_bound(firsts.begin(), firsts.end(), number) - firsts.begin() - 1;
    all[i].Run(number - firsts[i], scratch);
  });
}

// The ticket in a buffer. A ragged batch has it once for each lane.
std::pair<int32_t*, int64_t> Tickets(const Buffer& buffer) {
  const int64_t count = buffer.rank == 1 ? buffer.dims[0] : buffer.rank == 0;
  Require(buffer.type == Type::kInt32 && count > 0, "its ticket is missing");
  return {static_cast<int32_t*>(buffer.data), count};
}

}  // namespace

void RunKernel(std::string_view text, std::vector<Buffer> buffers, int64_t inputs, Sizes sizes,
               const Pool& pool) {
  const int64_t outputs = buffers.size() - inputs;
  const Call call = ParseCall(text, inputs, outputs);
  if (!call.uses_workspace) return RunPlans(call.plans, buffers, sizes, pool);

  Require(inputs > 0 && outputs > 0, "its ticket is missing");
  const auto [tickets, count] = Tickets(buffers[inputs]);
  std::unique_ptr<Workspace> workspace = Workspace::Take(*Tickets(buffers[0]).first);
  for (const Taken& taken : call.taken) {
    buffers.insert(buffers.begin() + inputs++, workspace->Find(taken.name, sizes));
  }
  for (const Made& made : call.made) buffers.push_back(workspace->Make(made, sizes));
  RunPlans(call.plans, buffers, sizes, pool);
  for (const Taken& taken : call.taken) {
    if (taken.is_last_use) workspace->Drop(taken.name);
  }
  if (call.is_last) Workspace::Finish(std::move(workspace));
  std::fill_n(tickets, count, call.is_last ? 0 : Workspace::HandOn(std::move(workspace)));
}

}  // namespace polyshape
