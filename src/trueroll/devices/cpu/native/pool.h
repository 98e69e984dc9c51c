// Worker threads. Items are independent, so which thread runs one never shows in a result.
#pragma once
#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace trueroll {

enum class Denormals { kFlushed, kKept };

// OpenMP's GOMP_parallel: it calls work(argument) on each of `threads` threads, and waits for them.
using Team = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

class Pool {
 public:
  // With a team, the pool starts no workers and runs on the team's. torch's threads spin between its operations, and
  // would otherwise hold the cores that the pool's own need.
  Pool(int threads, Team team);
  ~Pool();
  int threads() const { return threads_; }

  // Thread t starts on items [share(t), share(t + 1)), in order, and then helps the others.
  int share(int items, int thread) const { return int(int64_t(items) * thread / threads_); }

  // Calls work(item) for every item, rounding to nearest, and returns when all are done. The caller is
  // thread 0. It never waits for a worker that has not begun, so a sleeping one costs nothing.
  template <class Work>
  void run(Denormals denormals, int items, const Work& work) {
    run(denormals, items, [](const void* context, int item) { (*static_cast<const Work*>(context))(item); }, &work);
  }

 private:
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };
  // What a forked child, which has no workers, must not destroy.
  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void run(Denormals, int items, void (*call)(const void*, int), const void* context);
  void run_on_team();
  void run_on_workers();
  void drain(int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  const Team team_;
  const pid_t owner_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Crew> crew_;
  std::mutex caller_;
  void (*call_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  Denormals denormals_ = Denormals::kFlushed;
  std::atomic<bool> out_of_memory_{false};
  alignas(128) std::atomic<uint64_t> job_{0};  // Odd while a job is open.
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> inside_{0};
  alignas(128) std::atomic<int> sleepers_{0};
};

}  // namespace trueroll
