// PyTorch's pinned allocator is a C++ class whose layout changes between versions. This file is that
// class. It is compiled for the user's PyTorch, and passes each call on to src/allocator.rs.
//
// virtuals.py defines HAS_name for each virtual method in that PyTorch's headers, and refuses a PyTorch
// that has one which is not overridden here.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>
#include <thread>

namespace {

struct Figures {
  int64_t reserved, chunks, pin_calls, pin_microseconds;
};

struct Failure {
  const char* text;
  enum { RUNTIME, MEMORY, VALUE } kind;
};

void check(Failure failure) {
  if (!failure.text) return;
  TORCH_CHECK_WITH(OutOfMemoryError, failure.kind != Failure::MEMORY, "pinpool: ", failure.text);
  TORCH_CHECK_VALUE(failure.kind != Failure::VALUE, "pinpool: ", failure.text);
  TORCH_CHECK(false, "pinpool: ", failure.text);
}

struct Hooks {
  Failure (*allocate)(size_t bytes, size_t device, void** block);
  size_t (*free)(void* block);
  bool (*record)(void* pointer, size_t device, void* stream);
  Failure (*empty_cache)();
  void (*figures)(Figures*);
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

void move_to(at::Stat& stat, int64_t now) {
  now >= stat.current ? stat.increase(now - stat.current) : stat.decrease(stat.current - now);
}

void add(at::Stat& sum, const at::Stat& more) {
  sum = {sum.current + more.current, sum.peak + more.peak, sum.allocated + more.allocated, sum.freed + more.freed};
}

// It is taken twice for each tensor, and costs half of what a mutex does.
struct BriefLock {
  std::atomic<bool> is_taken{false};
  void lock() {
    while (is_taken.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_taken.store(false, std::memory_order_release); }
};

// A build of PyTorch without CUDA has no allocator of its own, and gets the base class's answer.
#define PASS_ON(method, ...) (stock ? stock->method(__VA_ARGS__) : HostAllocator::method(__VA_ARGS__))

// How many of PyTorch's host memory pools this thread is inside.
thread_local int open_pools = 0;

// PyTorch's own allocator keeps the tensors that were pinned before, so it hears of every call too.
struct Allocator final : at::HostAllocator {
  const Hooks* hooks = nullptr;
  at::HostAllocator* stock = nullptr;
  // PyTorch never says that a failed capture has ended, so `is_capturing` can stay set. That is only slower.
  std::atomic<bool> allocates{false}, is_capturing{false}, keeps_history{false};
  // It guards the rest.
  BriefLock mutex;
  std::set<c10::MempoolId_t> captures;
  at::HostStats stats;
  Figures last{};
  int64_t tensors = 0;

  // Never destroyed, since tensors are still freed while the process exits.
  static Allocator& get() {
    static Allocator* const only = new Allocator;
    return *only;
  }

  at::DataPtr allocate(size_t bytes) override {
    // Only PyTorch's own blocks can belong to one of its pools, or show in its history.
    if (stock && (!allocates || open_pools > 0 || keeps_history)) return stock->allocate(bytes);
    void* block = nullptr;
    if (bytes > 0) {
      static const size_t device = device_in_use();
      check(hooks->allocate(bytes, device, &block));
    }
    at::DataPtr data(block, block, &release, at::kCPU);
    if (!block) return data;
    {
      std::lock_guard<BriefLock> lock(mutex);
      tensors++;
      stats.active_requests.increase(1);
      stats.active_bytes.increase(bytes);
    }
    // A captured kernel may use the block in place, and then nothing else records it.
    if (is_capturing) {
      const auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
      record_event(block, block, cuda->getStream(cuda->getDevice()));
    }
    return data;
  }

  static void release(void* block) {
    auto& self = get();
    if (const size_t bytes = block ? self.hooks->free(block) : 0) {
      std::lock_guard<BriefLock> lock(self.mutex);
      self.stats.active_requests.decrease(1);
      self.stats.active_bytes.decrease(bytes);
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return allocates ? &release : stock->raw_deleter(); }

  bool is_simple_data_ptr(const at::DataPtr& data) const override { return PASS_ON(is_simple_data_ptr, data); }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    if (hooks->record(pointer, stream.device_index(), stream.native_handle())) return true;
    return stock && stock->record_event(pointer, context, stream);
  }

  void begin_allocate_to_pool(c10::MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    if (stock) stock->begin_allocate_to_pool(id, std::move(filter));
    std::lock_guard<BriefLock> lock(mutex);
    captures.insert(id);
    is_capturing = true;
  }

  void end_allocate_to_pool(c10::MempoolId_t id) override {
    if (stock) stock->end_allocate_to_pool(id);
    std::lock_guard<BriefLock> lock(mutex);
    captures.erase(id);
    is_capturing = !captures.empty();
  }

  void release_pool(c10::MempoolId_t id) override {
    if (stock) stock->release_pool(id);
  }

  void empty_cache() override {
    if (stock) stock->empty_cache();
    updated_stats();
    check(hooks->empty_cache());
    updated_stats();
  }

  // The pool's figures only rise between two calls of this, unless it trades or releases idle chunks.
  at::HostStats updated_stats() {
    std::lock_guard<BriefLock> lock(mutex);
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
    std::lock_guard<BriefLock> lock(mutex);
    for (auto field : FIELDS) (stats.*field).reset_accumulated();
    stats.host_alloc_time.reset_accumulated();
  }

  void reset_peak_stats() override {
    if (stock) stock->reset_peak_stats();
    updated_stats();
    std::lock_guard<BriefLock> lock(mutex);
    for (auto field : FIELDS) (stats.*field).reset_peak();
  }

#ifdef HAS_record_history
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn context, size_t most,
                      c10::CachingDeviceAllocator::RecordContext when, bool clear) override {
    PASS_ON(record_history, enabled, context, most, when, clear);
    keeps_history = is_history_enabled();
  }
  bool is_history_enabled() const override { return PASS_ON(is_history_enabled); }
  std::vector<at::HostSegmentInfo> get_segments() override { return PASS_ON(get_segments); }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override { return PASS_ON(get_traces); }
#endif
#ifdef HAS_record_external_register
  void record_external_register(void* at, size_t bytes) override { PASS_ON(record_external_register, at, bytes); }
  void record_external_unregister(void* at) override { PASS_ON(record_external_unregister, at); }
#endif
#ifdef HAS_create_pool
  void create_pool(c10::MempoolId_t id) override { PASS_ON(create_pool, id); }
  void begin_allocate_current_thread_to_pool(c10::MempoolId_t id) override {
    PASS_ON(begin_allocate_current_thread_to_pool, id);
    open_pools++;
  }
  void end_allocate_current_thread_to_pool(c10::MempoolId_t id) override {
    PASS_ON(end_allocate_current_thread_to_pool, id);
    // The thread may have entered the pool before this class took over.
    if (open_pools > 0) open_pools--;
  }
  int get_pool_use_count(c10::MempoolId_t id) override { return PASS_ON(get_pool_use_count, id); }
#endif
#ifdef HAS_retain_pool
  bool retain_pool(c10::MempoolId_t id) override { return PASS_ON(retain_pool, id); }
  bool is_host_mem_pool(c10::MempoolId_t id) override { return PASS_ON(is_host_mem_pool, id); }
#endif
#ifdef HAS_allocation_stream_info
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* at) const override {
    return PASS_ON(allocation_stream_info, at);
  }
#endif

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
#ifdef HAS_record_history
  self.keeps_history = self.is_history_enabled();
#endif
  auto unlock = [] { Allocator::get().mutex.unlock(); };
  pthread_atfork([] { Allocator::get().mutex.lock(); }, unlock, unlock);
  // PyTorch publishes the pointer by a plain store, which on Arm could pass those above.
  std::atomic_thread_fence(std::memory_order_release);
  at::setHostAllocator(at::kCUDA, &self, 1);
}

// How many pinned tensors have been pinpool's blocks.
extern "C" __attribute__((visibility("default"))) int64_t pinpool_tensors() {
  std::lock_guard<BriefLock> lock(Allocator::get().mutex);
  return Allocator::get().tensors;
}
