// Two simulated accelerators for a CPU build of PyTorch. simulated_device.py builds and loads this.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {
constexpr auto kSim = c10::DeviceType::PrivateUse1;
using Base = c10::impl::FakeGuardImpl<kSim>;
std::recursive_mutex lock;
thread_local int fallback_depth = 0;  // the copies that a CPU fallback makes are not counted
enum Counter { kWaits, kCopiesToHost, kCopiesToDevice, kBytes };
int64_t counts[4];
std::vector<std::pair<at::Tensor, at::Tensor>> pending_copies;
std::map<const void*, size_t> pinned_sizes;
std::map<size_t, std::vector<void*>> free_pinned_blocks;

void wait_for_device() {
  std::lock_guard<std::recursive_mutex> held(lock);
  for (auto& [to, from] : pending_copies)
    std::memcpy(to.data_ptr(), from.data_ptr(), from.nbytes());
  pending_copies.clear();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  Base base;
  c10::DeviceType type() const override { return kSim; }
  c10::Device exchangeDevice(c10::Device d) const override { return base.exchangeDevice(d); }
  c10::Device getDevice() const override { return base.getDevice(); }
  void setDevice(c10::Device d) const override { base.setDevice(d); }
  void uncheckedSetDevice(c10::Device d) const noexcept override { base.uncheckedSetDevice(d); }
  c10::Stream getStream(c10::Device d) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, d);
  }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex,
              const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const c10::DeviceIndex) const noexcept override {}
  void synchronizeStream(const c10::Stream&) const override { wait_for_device(); }
  void synchronizeDevice(const c10::DeviceIndex) const override { wait_for_device(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct DeviceAllocator final : at::Allocator {
  at::DataPtr allocate(size_t size) override {
    void* data = size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
    return {data, data, &std::free, Base().getDevice()};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} device_allocator;
REGISTER_ALLOCATOR(kSim, &device_allocator);

struct PinnedAllocator final
    : at::Allocator {  // blocks are reused with their old contents, as CUDA's are
  static void release(void* data) {
    std::lock_guard<std::recursive_mutex> held(lock);
    free_pinned_blocks[pinned_sizes[data]].push_back(data);
  }
  at::DataPtr allocate(size_t size) override {
    std::lock_guard<std::recursive_mutex> held(lock);
    size_t block = 4;
    while (block < size) block *= 2;
    void* data;
    if (free_pinned_blocks[block].empty())
      pinned_sizes[data = std::calloc(block, 1)] = block;
    else
      data = free_pinned_blocks[block].back(), free_pinned_blocks[block].pop_back();
    return {data, data, &release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::recursive_mutex> held(lock);
    return pinned_sizes.count(data);
  }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
} hooks;
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(&hooks), true);

using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using OptionalDevice = std::optional<at::Device>;
const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef size, Type type, Layout, OptionalDevice device,
                 std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(type),
                                   format);
}
at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type, Layout,
                         OptionalDevice device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys,
                                           c10::dtype_or_default(type));
}
const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  c10::DeviceGuard guard(self.device());
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
  if (auto* storage = self.storage().unsafeGetStorageImpl(); needed > storage->nbytes()) {
    storage->set_data_ptr_noswap(device_allocator.allocate(needed));
    storage->set_nbytes(needed);
  }
  return self;
}
at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  if (stride.empty())
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  else
    self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  return self;
}
at::Tensor as_host_view(const at::Tensor& t) {
  return t.is_cpu()
             ? t
             : at::from_blob(t.data_ptr(), t.sizes(), t.strides(), at::TensorOptions(t.dtype()));
}
at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  std::lock_guard<std::recursive_mutex> held(lock);
  if (!fallback_depth && from.is_cpu() != to.is_cpu()) {
    counts[to.is_cpu() ? kCopiesToHost : kCopiesToDevice] += 1;
    counts[kBytes] += to.nbytes();
    if (!non_blocking)
      counts[kWaits] += 1, wait_for_device();
    else if (to.is_cpu() && to.is_contiguous() && pinned_sizes.count(to.storage().data())) {
      pending_copies.emplace_back(
          to, as_host_view(from).to(to.scalar_type()).expand_as(to).contiguous().clone());
      return to;  // it lands at the next wait
    }
  }
  as_host_view(to).copy_(as_host_view(from));
  return to;
}
at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return copy(from, to, false);
}
at::Scalar item(const at::Tensor& self) {
  if (!fallback_depth) counts[kWaits] += 1, wait_for_device();
  return as_host_view(self).item();
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  OptionalDevice first;
  auto check = [&](const at::Tensor& t) {
    if (!t.defined() || (t.is_cpu() && t.dim() == 0)) return;
    TORCH_CHECK(!first || *first == t.device(),
                "Expected all tensors to be on the same device, but ", op.schema().name(), " got ",
                *first, " and ", t.device());
    first = t.device();
  };
  for (const auto& each : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (each.isTensor())
      check(each.toTensor());
    else if (each.isTensorList())
      for (const at::Tensor& t : each.toTensorVector()) check(t);
  }
  struct InFallback {
    InFallback() { ++fallback_depth; }
    ~InFallback() { --fallback_depth; }
  } scope;
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
}
}  // namespace

extern "C" {
int64_t sim_count(int which) { return counts[which]; }
void sim_wait() { wait_for_device(); }
int sim_current() { return Base::getDeviceIndex(); }
void sim_set(int index) { Base::setDeviceIndex(index); }
}
