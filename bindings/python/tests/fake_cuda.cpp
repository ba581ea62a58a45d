// Lets a build of PyTorch without CUDA have tensors on the stand-in driver, and says what becomes of their copies.

#include <ATen/TensorIterator.h>
#include <ATen/native/Copy.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#define EXPORT extern "C" __attribute__((visibility("default")))

// As `State` in test_copies.py.
struct State {
  void* stream;
  int stock_copies, waits;
  bool refuses_waits;
};
static State state;

struct Cuda final : c10::impl::NoOpDeviceGuardImpl<at::kCUDA> {
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  void* getStreamNativeHandle(const c10::Stream) const override { return state.stream; }
  void synchronizeStream(const c10::Stream&) const override {
    TORCH_CHECK(!state.refuses_waits, "called a synchronizing CUDA operation");
    state.waits++;
  }
};

EXPORT State* start() {
  c10::impl::DeviceGuardImplRegistrar(at::kCUDA, new Cuda);
  at::native::copy_stub.set_cuda_dispatch_ptr([](at::TensorIterator&, bool) { state.stock_copies++; });
  return &state;
}

// Gives a tensor the device memory at `address` in place of its own.
EXPORT void move_to_gpu(c10::TensorImpl* tensor, void* address) {
  const c10::Device gpu(at::kCUDA, 0);
  tensor->set_storage_keep_dtype({{}, tensor->storage().nbytes(), c10::DataPtr(address, gpu)});
  tensor->_change_backend_component_keys(gpu);
}
