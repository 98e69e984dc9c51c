#include "pool.h"

#include <unistd.h>

#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace trueroll {
namespace {

// Long enough to bridge the Python between two steps; after that an idle worker sleeps.
constexpr auto kSpin = std::chrono::microseconds(500);

// Rounds to nearest, whatever another library has set; then restores the thread's own mode.
class FloatMode {
 public:
#if defined(__x86_64__)
  explicit FloatMode(Denormals denormals) : saved_(_mm_getcsr()) {
    _mm_setcsr(denormals == Denormals::kFlushed ? 0x9fc0 : 0x1f80);
  }
  ~FloatMode() { _mm_setcsr(unsigned(saved_)); }
#else
  explicit FloatMode(Denormals denormals) {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" ::"r"(uint64_t(denormals == Denormals::kFlushed) << 24) : "memory");
  }
  ~FloatMode() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }
#endif

 private:
  uint64_t saved_;
};

// One turn of a wait. Now and then it offers the core to another thread, and returns true.
bool relax(unsigned turn) {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("yield");
#endif
  if (turn % 1024) return false;
  std::this_thread::yield();
  return true;
}

}  // namespace

Pool::Pool(int threads, Team team)
    : threads_(threads), team_(team), owner_(getpid()), shares_(new Share[threads]), crew_(new Crew) {
  if (team) return;
  try {
    for (int thread = 1; thread < threads; ++thread) crew_->workers.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == owner_) stop();
  else (void)crew_.release();
}

void Pool::stop() {
  {
    std::lock_guard lock(crew_->mutex);
    stopping_ = true;
  }
  crew_->wake.notify_all();
  for (auto& worker : crew_->workers) worker.join();
}

void Pool::run(Denormals denormals, int items, void (*call)(const void*, int), const void* context) {
  if (items <= 1 || threads_ == 1) {
    FloatMode mode(denormals);
    for (int item = 0; item < items; ++item) call(context, item);
    return;
  }
  std::lock_guard caller(caller_);
  call_ = call;
  context_ = context;
  denormals_ = denormals;
  for (int thread = 0; thread < threads_; ++thread) {
    shares_[thread].next.store(share(items, thread), std::memory_order_relaxed);
    shares_[thread].end = share(items, thread + 1);
  }
  if (team_ && getpid() == owner_) run_on_team();
  else run_on_workers();
  if (out_of_memory_.exchange(false)) throw std::bad_alloc();
}

void Pool::run_on_team() {
  struct Job {
    Pool& pool;
    std::atomic<int> arrived{0};
  } job{*this};
  auto work = [](void* given) {
    Job& job = *static_cast<Job*>(given);
    job.pool.drain(job.arrived++);
  };
  team_(work, &job, unsigned(threads_), 0);
}

void Pool::run_on_workers() {
  ++job_;
  if (sleepers_ > 0 && getpid() == owner_) {
    std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
  drain(0);
  ++job_;
  for (unsigned turn = 1; inside_ > 0; ++turn) relax(turn);
}

void Pool::drain(int thread) {
  FloatMode mode(denormals_);
  try {
    for (int offset = 0; offset < threads_; ++offset) {
      Share& share = shares_[(thread + offset) % threads_];
      for (int item; (item = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) call_(context_, item);
    }
  } catch (const std::bad_alloc&) {
    out_of_memory_ = true;
  }
}

void Pool::serve(int thread) {
  uint64_t served = 0, job = 0;
  auto called = [&] { return ((job = job_) % 2 && job != served) || stopping_; };
  while (true) {
    auto deadline = std::chrono::steady_clock::now() + kSpin;
    for (unsigned turn = 1; !called(); ++turn) {
      if (relax(turn) && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(crew_->mutex);
        ++sleepers_;
        if (!called()) crew_->wake.wait(lock);
        --sleepers_;
        deadline = std::chrono::steady_clock::now() + kSpin;
      }
    }
    if (stopping_) return;
    // Announce first and look again: either the caller sees us inside, or we see the job closed.
    ++inside_;
    if (job_ == job) drain(thread);
    --inside_;
    served = job;
  }
}

}  // namespace trueroll
