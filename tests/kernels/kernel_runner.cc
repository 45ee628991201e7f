// The kernel as a program of its own, for sanitizers and emulators. See native_runner.py.
//
// It answers one call after another. Each buffer is allocated at its exact size. The kernel runs on
// one thread and on five, which must give the same bytes. The argument names the instruction set.
#include <cstring>
#include <iostream>
#include <map>
#include <string>
#include <thread>

#include "kernel.h"

using Bytes = std::vector<char>;

static int64_t ReadNumber() {
  int64_t number = 0;
  std::cin.read(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

static Bytes ReadBytes() {
  Bytes bytes(ReadNumber());
  std::cin.read(bytes.data(), bytes.size());
  return bytes;
}

static void WriteBytes(const Bytes& bytes) {
  const int64_t count = bytes.size();
  std::cout.write(reinterpret_cast<const char*>(&count), sizeof count).write(bytes.data(), count);
}

static int32_t& Ticket(Bytes& bytes) { return *reinterpret_cast<int32_t*>(bytes.data()); }

// Returns the outputs. The two runs have a workspace each, so a ticket stands for two.
static std::vector<Bytes> Answer() {
  static std::map<int32_t, int32_t> other_ticket;
  const bool has_ticket = ReadNumber();
  const Bytes plans = ReadBytes(), vector = ReadBytes();
  const int64_t lanes = ReadNumber(), sizes = ReadNumber(), inputs = ReadNumber();
  std::vector<polyshape::Buffer> buffers(ReadNumber());
  std::vector<std::vector<int64_t>> dims(buffers.size());
  std::vector<Bytes> given;
  for (size_t i = 0; i < buffers.size(); ++i) {
    dims[i].resize(ReadNumber());
    for (int64_t& dim : dims[i]) dim = ReadNumber();
    buffers[i] = {nullptr, static_cast<polyshape::Type>(ReadNumber()), dims[i].data(),
                  static_cast<int64_t>(dims[i].size())};
    given.push_back(ReadBytes());
  }

  std::vector<std::vector<Bytes>> results;
  for (int64_t threads : {1, 5}) {
    std::vector<Bytes> data = given;
    if (has_ticket && threads > 1) Ticket(data[0]) = other_ticket[Ticket(data[0])];
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i].data = data[i].data();
    std::vector<std::thread> workers;
    const polyshape::Pool pool{threads, [&](std::function<void()> f) { workers.emplace_back(f); }};
    polyshape::RunKernel({plans.data(), plans.size()}, buffers, inputs,
                         {reinterpret_cast<const int32_t*>(vector.data()), lanes, sizes}, pool);
    for (std::thread& worker : workers) worker.join();
    results.emplace_back(data.begin() + inputs, data.end());
  }
  if (has_ticket) {
    other_ticket[Ticket(results[0][0])] = Ticket(results[1][0]);
    results[1][0] = results[0][0];
  }
  polyshape::Require(results[0] == results[1], "the result depends on the number of threads");
  return results[0];
}

// An answer is a message, which is empty if all is well, and then the outputs.
int main(int count, char** arguments) {
  if (count > 1 && !polyshape::SelectIsa(arguments[1])) return 3;
  while (std::cin.peek() != EOF) {
    try {
      const std::vector<Bytes> outputs = Answer();
      WriteBytes({});
      for (const Bytes& output : outputs) WriteBytes(output);
    } catch (const polyshape::Invalid& error) {
      WriteBytes({error.what(), error.what() + std::strlen(error.what())});
    }
    std::cout.flush();
  }
}
