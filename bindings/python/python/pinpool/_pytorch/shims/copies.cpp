// PyTorch sends every copy to or from a GPU through one function pointer. This file takes its place,
// and offers the large, plain copies of ordinary memory to src/copies.rs. PyTorch makes all the rest.

#include <ATen/TensorIterator.h>
#include <ATen/native/Copy.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

namespace {

// As `RawCopy` in Rust.
struct Copy {
  void *host, *on_device;
  size_t bytes;
  void* stream;
  bool is_upload;
};

struct Hooks {
  bool (*is_worth_staging)(const Copy*, size_t device);
  bool (*stage)(const Copy*, size_t device);
};

// From this length staging gains, and the driver too waits for the stream, whatever `non_blocking` says.
constexpr size_t SHORTEST = 3 << 20;

const Hooks* hooks;
at::native::copy_fn stock;

// Says whether it made the copy. PyTorch converts and gathers in temporaries, whose copies come here too.
bool stage(at::TensorIterator& pair, size_t bytes, bool non_blocking) {
  const auto &to = pair.tensor_base(0), &from = pair.tensor_base(1);
  const bool is_upload = from.is_cpu();
  const bool is_plain = to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
                        to.is_neg() == from.is_neg() && pair.is_contiguous();
  if (!is_plain || is_upload == to.is_cpu()) return false;

  const auto* cuda = c10::impl::getDeviceGuardImpl(at::kCUDA);
  const c10::Stream stream = cuda->getStream((is_upload ? to : from).device());
  const Copy copy{pair.data_ptr(is_upload), pair.data_ptr(!is_upload), bytes, stream.native_handle(), is_upload};
  if (!hooks->is_worth_staging(&copy, stream.device_index())) return false;
  // This wait is PyTorch's own, so it raises, warns and traces as a blocking copy does.
  if (!non_blocking) cuda->synchronizeStream(stream);
  // After a failure PyTorch makes the copy again, and raises its own error if the fault lasts.
  return hooks->stage(&copy, stream.device_index());
}

void copy(at::TensorIterator& pair, bool non_blocking) {
  // PyTorch found this function by a plain load. On Arm, `hooks` and `stock` could be read before that.
  std::atomic_thread_fence(std::memory_order_acquire);
  const size_t bytes = pair.numel() * pair.element_size(0);
  if (bytes < SHORTEST || !stage(pair, bytes, non_blocking)) stock(pair, non_blocking);
}

}  // namespace

// From now on, large copies of ordinary memory are staged. A build of PyTorch without CUDA makes none.
extern "C" __attribute__((visibility("default"))) void pinpool_attach_copies(const void* table) {
  // The stub has no way to read its pointer, but `impl` is its only member.
  static_assert(sizeof at::native::copy_stub == sizeof(at::native::DispatchStubImpl));
  const auto& impl = reinterpret_cast<at::native::DispatchStubImpl&>(at::native::copy_stub);
  if (hooks || !impl.cuda_dispatch_ptr) return;
  hooks = static_cast<const Hooks*>(table);
  stock = reinterpret_cast<at::native::copy_fn>(impl.cuda_dispatch_ptr);
  std::atomic_thread_fence(std::memory_order_release);
  at::native::copy_stub.set_cuda_dispatch_ptr(copy);
}
