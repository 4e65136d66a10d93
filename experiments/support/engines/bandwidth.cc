// Prints the most bytes a second that so many threads can read from memory: bandwidth THREADS
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

constexpr int64_t kWords = int64_t{1} << 27;  // 1 GiB, which no cache holds
constexpr int kLine = 8, kAhead = 16 * kLine;
volatile uint64_t sink;

// One word of each cache line. Some CPUs are fastest with one stream, and some with several.
void Read(const uint64_t* words, int64_t count, int streams) {
  const int64_t each = count / streams;
  uint64_t sum = 0;
  for (int64_t i = 0; i < each; i += kLine) {
    for (const uint64_t* at = words + i; at < words + streams * each; at += each) {
      __builtin_prefetch(at + kAhead);
      sum += *at;
    }
  }
  sink = sum;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const std::vector<uint64_t> memory(kWords + kAhead, 1);
  const int64_t share = kWords / threads - 4032;  // streams a power of two apart would collide
  double best = 0;
  for (int streams : {1, 2, 4, 8, 1, 2, 4, 8}) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (int i = 0; i < threads; ++i) readers.emplace_back(Read, &memory[i * share], share, streams);
    for (std::thread& reader : readers) reader.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    best = std::max(best, threads * share * sizeof(uint64_t) / taken.count());
  }
  std::printf("%.0f\n", best);
}
