// A team of threads that share out numbered tasks as they become free.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace relume {

class Pool {
 public:
  using Task = std::function<void(int index, int thread)>;

  explicit Pool(int threads) : threads_(threads) {
    // Threads are detached and keep the shared state alive, so a forked child, which has none of
    // them, can still drop its copy of the pool.
    try {
      for (int thread = 1; thread < threads; ++thread) std::thread(serve, shared_, thread).detach();
    } catch (...) {
      stop();
      throw;
    }
  }
  Pool(const Pool&) = delete;
  ~Pool() { stop(); }

  int threads() const { return threads_; }

  // Calls task(index, thread) for every index below count, and returns when all are done.
  void run(int count, const Task& task) {
    const std::lock_guard one_caller(mutex_);
    Shared& shared = *shared_;
    shared.task = &task;
    shared.count = count;
    // Neighbouring tasks touch neighbouring memory, so long lists are handed out in runs.
    shared.step = std::clamp(count / (32 * threads_), 1, 16);
    shared.next = 0;
    shared.busy = threads_ - 1;
    ++shared.round;
    shared.round.notify_all();
    work(shared, 0);
    while (const int busy = shared.busy) shared.busy.wait(busy);
  }

 private:
  struct Shared {
    const Task* task = nullptr;
    int count = 0, step = 1;
    std::atomic<int> next, busy, round;
  };

  static void work(Shared& shared, int thread) {
    for (int first; (first = shared.next.fetch_add(shared.step)) < shared.count;) {
      const int end = std::min(first + shared.step, shared.count);
      for (int index = first; index < end; ++index) (*shared.task)(index, thread);
    }
  }

  static void serve(const std::shared_ptr<Shared>& shared, int thread) {
    for (int seen = 0;;) {
      shared->round.wait(seen);
      seen = shared->round;
      if (!shared->task) return;
      work(*shared, thread);
      if (--shared->busy == 0) shared->busy.notify_one();
    }
  }

  void stop() {
    shared_->task = nullptr;
    ++shared_->round;
    shared_->round.notify_all();
  }

  const int threads_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::mutex mutex_;
};

}  // namespace relume
