// PyTorch's pinned allocator is a C++ class whose layout changes between versions. This file is that
// class. It is compiled for the user's PyTorch, and passes each call on to src/allocator.rs.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>

namespace {

struct Figures {
  int64_t reserved, chunks, pin_calls, pin_microseconds;
};

struct Hooks {
  const char* (*allocate)(size_t bytes, size_t device, void** block);
  size_t (*free)(void* block);
  bool (*record)(void* pointer, size_t device, void* stream, uint64_t graph);
  const char* (*empty_cache)();
  void (*figures)(Figures*);
  void (*begin_capture)(uint64_t graph);
  void (*end_capture)();
  void (*release_graph)(uint64_t graph);
};

// A device that the program uses already, so that pinning opens no context on another.
size_t device_in_use() {
  const auto& cuda = at::detail::getCUDAHooks();
  const auto current = cuda.getCurrentDevice();
  if (cuda.hasPrimaryContext(current)) return current;
  for (c10::DeviceIndex device = 0; device < cuda.deviceCount(); device++)
    if (cuda.hasPrimaryContext(device)) return device;
  return current;
}

uint64_t number_of(c10::MempoolId_t id) { return id.first << 32 | id.second; }

void move_to(at::Stat& stat, int64_t now) {
  now >= stat.current ? stat.increase(now - stat.current) : stat.decrease(stat.current - now);
}

void add(at::Stat& sum, const at::Stat& more) {
  sum = {sum.current + more.current, sum.peak + more.peak, sum.allocated + more.allocated, sum.freed + more.freed};
}

// PyTorch's own allocator keeps the tensors that were pinned before, so it hears of every call too.
struct Allocator final : at::HostAllocator {
  const Hooks* hooks = nullptr;
  at::HostAllocator* stock = nullptr;
  std::atomic<bool> allocates{false}, is_capturing{false};
  // It guards the rest.
  std::mutex mutex;
  std::map<c10::MempoolId_t, std::function<bool(c10::Stream)>> captures;
  at::HostStats stats;
  Figures last{};

  // Never destroyed, since tensors are still freed while the process exits.
  static Allocator& get() {
    static Allocator* const only = new Allocator;
    return *only;
  }

  at::DataPtr allocate(size_t bytes) override {
    if (!allocates) return stock->allocate(bytes);
    void* block = nullptr;
    if (bytes > 0) {
      static const size_t device = device_in_use();
      const char* error = hooks->allocate(bytes, device, &block);
      TORCH_CHECK_WITH(OutOfMemoryError, !error, "pinpool: ", error);
    }
    at::DataPtr data(block, block, &release, at::kCPU);
    if (!block) return data;
    {
      std::lock_guard<std::mutex> lock(mutex);
      stats.active_requests.increase(1);
      stats.active_bytes.increase(bytes);
    }
    // A captured kernel may use the block in place, and then nothing else records it.
    if (is_capturing) {
      const auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
      const auto stream = cuda->getStream(cuda->getDevice());
      if (graph_of(stream)) record_event(block, block, stream);
    }
    return data;
  }

  static void release(void* block) {
    auto& self = get();
    if (const size_t bytes = block ? self.hooks->free(block) : 0) {
      std::lock_guard<std::mutex> lock(self.mutex);
      self.stats.active_requests.decrease(1);
      self.stats.active_bytes.decrease(bytes);
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return allocates ? &release : stock->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    if (hooks->record(pointer, stream.device_index(), stream.native_handle(), graph_of(stream))) return true;
    return stock && stock->record_event(pointer, context, stream);
  }

  uint64_t graph_of(c10::Stream stream) {
    if (!is_capturing) return 0;
    std::lock_guard<std::mutex> lock(mutex);
    for (const auto& [id, captures_stream] : captures)
      if (captures_stream(stream)) return number_of(id);
    return 0;
  }

  void begin_allocate_to_pool(c10::MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    if (stock) stock->begin_allocate_to_pool(id, filter);
    std::lock_guard<std::mutex> lock(mutex);
    if (captures.emplace(id, std::move(filter)).second) hooks->begin_capture(number_of(id));
    is_capturing = true;
  }

  void end_allocate_to_pool(c10::MempoolId_t id) override {
    if (stock) stock->end_allocate_to_pool(id);
    std::lock_guard<std::mutex> lock(mutex);
    if (captures.erase(id)) hooks->end_capture();
    is_capturing = !captures.empty();
  }

  void release_pool(c10::MempoolId_t id) override {
    if (stock) stock->release_pool(id);
    hooks->release_graph(number_of(id));
  }

  void empty_cache() override {
    if (stock) stock->empty_cache();
    updated_stats();
    const char* error = hooks->empty_cache();
    TORCH_CHECK(!error, "pinpool: ", error);
    updated_stats();
  }

  // The pool's figures only rise between two calls of this, unless it trades or releases idle chunks.
  at::HostStats updated_stats() {
    std::lock_guard<std::mutex> lock(mutex);
    const Figures before = last;
    hooks->figures(&last);
    move_to(stats.allocated_bytes, last.reserved);
    move_to(stats.allocations, last.chunks);
    stats.host_alloc_time.count += last.pin_calls - before.pin_calls;
    stats.host_alloc_time.total += last.pin_microseconds - before.pin_microseconds;
    return stats;
  }

  at::HostStats get_stats() override {
    at::HostStats sum = stock ? stock->get_stats() : at::HostStats(), ours = updated_stats();
    for (auto field : FIELDS) add(sum.*field, ours.*field);
    sum.host_alloc_time.count += ours.host_alloc_time.count;
    sum.host_alloc_time.total += ours.host_alloc_time.total;
    sum.num_host_alloc += ours.allocations.allocated;
    sum.num_host_free += ours.allocations.freed;
    return sum;
  }

  void reset_accumulated_stats() override {
    if (stock) stock->reset_accumulated_stats();
    updated_stats();
    std::lock_guard<std::mutex> lock(mutex);
    for (auto field : FIELDS) (stats.*field).reset_accumulated();
    stats.host_alloc_time.reset_accumulated();
  }

  void reset_peak_stats() override {
    if (stock) stock->reset_peak_stats();
    updated_stats();
    std::lock_guard<std::mutex> lock(mutex);
    for (auto field : FIELDS) (stats.*field).reset_peak();
  }

  static constexpr at::Stat at::HostStats::*FIELDS[] = {
      &at::HostStats::active_requests, &at::HostStats::active_bytes, &at::HostStats::allocations,
      &at::HostStats::allocated_bytes};
};

}  // namespace

// From now on, copies from pinpool's blocks are seen. With `allocates`, pinned tensors are such blocks.
extern "C" __attribute__((visibility("default"))) void pinpool_attach(const void* hooks, bool allocates) {
  auto& self = Allocator::get();
  if (allocates) self.allocates = true;
  if (self.hooks) return;
  self.hooks = static_cast<const Hooks*>(hooks);
  // A build of PyTorch without CUDA has none, and never pins.
  self.stock = at::detail::getCUDAHooks().isBuilt() ? at::getHostAllocator(at::kCUDA) : nullptr;
  auto unlock = [] { Allocator::get().mutex.unlock(); };
  pthread_atfork([] { Allocator::get().mutex.lock(); }, unlock, unlock);
  at::setHostAllocator(at::kCUDA, &self, 1);
}
