// The kernel as a program of its own, for sanitizers and emulators. See native_runner.py.
//
// Each buffer is allocated at its exact size. The kernel runs on one thread and on five, which must
// give the same bytes. An argument, if there is one, names the instruction set.
#include <cstring>
#include <iostream>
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

int main(int count, char** arguments) {
  if (count > 1 && !polyshape::SelectIsa(arguments[1])) return 3;
  const Bytes plans = ReadBytes(), vector = ReadBytes();
  const int64_t lanes = ReadNumber(), sizes = ReadNumber(), inputs = ReadNumber();
  std::vector<polyshape::Buffer> buffers(ReadNumber());
  std::vector<std::vector<int64_t>> dims(buffers.size());
  std::vector<Bytes> given;
  for (size_t i = 0; i < buffers.size(); ++i) {
    dims[i].resize(ReadNumber());
    for (int64_t& dim : dims[i]) dim = ReadNumber();
    buffers[i] = {nullptr, ReadNumber() != 0, dims[i].data(), static_cast<int64_t>(dims[i].size())};
    given.push_back(ReadBytes());
  }

  std::vector<std::vector<Bytes>> results;
  for (int64_t threads : {1, 5}) {
    std::vector<Bytes>& data = results.emplace_back(given);
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i].data = data[i].data();
    std::vector<std::thread> workers;
    const polyshape::Pool pool{threads, [&](std::function<void()> f) { workers.emplace_back(f); }};
    try {
      polyshape::RunKernel({plans.data(), plans.size()}, buffers, inputs,
                           {reinterpret_cast<const int32_t*>(vector.data()), lanes, sizes}, pool);
    } catch (const polyshape::Invalid& error) {
      std::cerr << "A polyshape kernel cannot run: " << error.what();
      return 2;
    }
    for (std::thread& worker : workers) worker.join();
  }
  if (results[0] != results[1]) {
    std::cerr << "The result depends on the number of threads.";
    return 4;
  }
  for (size_t i = inputs; i < buffers.size(); ++i) {
    std::cout.write(results[0][i].data(), results[0][i].size());
  }
}
