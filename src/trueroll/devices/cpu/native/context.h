// What every kernel is handed, and the memory that kernels work in.
#pragma once
#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "exact_sums.h"
#include "gradient_loops.h"
#include "pool.h"

namespace trueroll {

struct Isa {
  const char* name;
  const Primitives* primitives;
  const ExactSums* exact_sums;
  const GradientLoops* gradients;
};

// The instruction sets that this CPU has, best first.
std::vector<Isa> available_isas();

struct Context {
  Context(const Isa& chosen, int threads, Team team)
      : isa(*chosen.primitives), exact_sums(*chosen.exact_sums), gradients(*chosen.gradients), pool(threads, team) {}

  // Calls work(item) for every item. Arithmetic 1 flushes denormals, as vdpbf16ps always does; arithmetic 2 keeps them.
  template <class Work>
  void run(Dtype dtype, int items, const Work& work) {
    pool.run(dtype == Dtype::kInt16 ? Denormals::kKept : Denormals::kFlushed, items, work);
  }

  // Calls work(row) for rows of `width` floats, in batches large enough to be worth a thread.
  template <class Work>
  void each_row(Dtype dtype, int rows, int width, const Work& work) {
    const int batch = std::max(1, 4096 / std::max(1, width));
    run(dtype, (rows + batch - 1) / batch, [&](int item) {
      for (int row = item * batch; row < std::min(rows, (item + 1) * batch); ++row) work(row);
    });
  }

  void rms_norm(Dtype dtype, const float* x, const float* weight, int n, float eps, float* y) const {
    (dtype == Dtype::kInt16 ? exact_sums.rms_norm : isa.rms_norm)(x, weight, n, eps, y);
  }

  const Primitives& isa;
  const ExactSums& exact_sums;
  const GradientLoops& gradients;
  Pool pool;
};

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

template <class T>
T within(T size, T least, T most) {
  require(size >= least && size <= most, "a size of the cache is out of range");
  return size;
}

constexpr int parts_of(int total, int size) { return (total + size - 1) / size; }

// Zeroed address space, on huge pages where the system has them. It costs memory only once touched.
class Memory {
 public:
  explicit Memory(size_t bytes) : bytes_(bytes), mapped_(bytes + kHugePage) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<char*>(base_) + (kHugePage - reinterpret_cast<uintptr_t>(base_) % kHugePage) % kHugePage;
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);
#endif
  }
  Memory(const Memory&) = delete;
  ~Memory() { munmap(base_, mapped_); }

  char* take(size_t bytes) {
    require(bytes <= bytes_ - taken_, "the memory is used up");
    taken_ += bytes;
    return data_ + taken_ - bytes;
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  size_t bytes_, mapped_, taken_ = 0;
  void* base_;
  char* data_;
};

// A reusable buffer, aligned to a cache line. Its contents do not survive growing.
class Scratch {
 public:
  template <class T = float>
  T* hold(size_t count) {
    if (count * sizeof(T) > bytes_ || !data_) {
      data_.reset();
      bytes_ = count * sizeof(T) + count * sizeof(T) / 4;
      data_.reset(::operator new(bytes_, std::align_val_t(kLine)));
    }
    return static_cast<T*>(data_.get());
  }

 private:
  struct Free {
    void operator()(void* data) const { ::operator delete(data, std::align_val_t(kLine)); }
  };
  std::unique_ptr<void, Free> data_;
  size_t bytes_ = 0;
};

}  // namespace trueroll
