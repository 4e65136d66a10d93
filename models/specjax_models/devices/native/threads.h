// This file holds a thread pool for jobs that take only microseconds each.
//
// A step of a small model makes over a hundred calls, and waking a sleeping thread for each would
// cost as much as the call. So workers spin for a while before they sleep. The caller works too,
// and waits only for tasks that a worker has really begun.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace specjax {

// Returns this thread's scratch array of `count` items. Its next call for that type reuses it.
template <typename Type>
Type* Scratch(size_t count) {
  thread_local std::vector<Type> memory;
  if (memory.size() < count) memory.resize(count);
  return memory.data();
}

class Pool {
 public:
  // The workers are never joined, so a pool must never be destroyed.
  explicit Pool(int threads) : threads_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this] { Serve(); }).detach();
  }

  int threads() const { return threads_; }

  // Calls task(0), ..., task(count - 1), in any order and on any threads.
  template <typename Task>
  void Run(int64_t count, const Task& task) {
    std::unique_lock<std::mutex> owner(busy_, std::try_to_lock);
    if (count == 1 || !owner) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int64_t i) { (*static_cast<const Task*>(erased))(i); };
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

 private:
  static constexpr std::chrono::microseconds kSpin{2000};

  // Claims and runs tasks until none is left. The job's fields are read only after a task has been
  // claimed, and Run cannot return before that task ends.
  void Work() {
    for (int64_t claim; (claim = unclaimed_--) > 0; --unfinished_) call_(task_, count_ - claim);
  }

  // Runs a worker for ever: it spins for kSpin after each job, and then sleeps until the next.
  void Serve() {
    for (;; Work()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpin;
      while (unclaimed_ <= 0 && std::chrono::steady_clock::now() < deadline) {
        std::this_thread::yield();
      }
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  const int threads_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::mutex busy_, sleep_;
  std::condition_variable wake_;
};

}  // namespace specjax
