// A CUDA device for a CPU build of torch. Its tensors say cuda:N and live in host memory.
//
// Autograd, autocast and imoe take their CUDA branches. Each operator then checks its arguments' devices as
// CUDA's would, warns if it would make the host wait, and runs the CPU's kernel on the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <algorithm>
#include <cstring>

namespace {

using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Storage, c10::Stream;

constexpr DeviceIndex kDevices = 4;
thread_local DeviceIndex current_device = 0;

// Work is done when it is queued, so streams and events have nothing to do.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { note_sync(); }
  void synchronizeStream(const Stream&) const override { note_sync(); }
  void synchronizeDevice(DeviceIndex) const override { note_sync(); }

  // In the words of torch.cuda.set_sync_debug_mode, so that one counter serves both kinds of device.
  static void note_sync() { TORCH_WARN("called a synchronizing CUDA operation"); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// The memory of `owner` under the name of another device. It keeps `owner` alive.
c10::DataPtr borrow(const Storage& owner, Device device) {
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  return {owner.mutable_data(), new Storage(owner), release, device};
}

Storage alias(const Storage& owner, Device device) {
  return {Storage::use_byte_size_t(), owner.nbytes(), borrow(owner, device), c10::GetCPUAllocator(), true};
}

void point(const Tensor& tensor, Storage storage, const Tensor& layout) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(), layout.storage_offset());
}

Tensor tensor_on(Storage storage, const Tensor& layout) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(Storage(storage), keys, layout.dtype());
  point(tensor, std::move(storage), layout);
  return tensor;
}

Tensor host_alias(const Tensor& tensor) { return tensor_on(alias(tensor.storage(), c10::kCPU), tensor); }

// `value`, with `change` applied to each tensor in it.
template <typename Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// One call of a CPU kernel: its arguments go to the host, and its results come back. Nothing is copied.
class HostCall {
 public:
  IValue to_host(const IValue& argument) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      target_ = argument.toDevice().has_index() ? argument.toDevice() : Guard().getDevice();
      return Device(c10::kCPU);
    }
    if (argument.isDevice()) target_ = argument.toDevice();
    if (argument.isStorage()) return host_storage(argument.toStorage());
    return map_tensors(argument, [&](const Tensor& tensor) { return host_tensor(tensor); });
  }

  bool targets_device() const { return target_ && target_->is_cuda(); }

  // Passes on what the kernel did to its arguments besides writing to them, as resize_ and set_ do.
  void update_arguments() {
    for (auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(borrow(host, device.device()));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      Storage storage = device_storage(host.storage());
      bool same_layout = host.sizes() == device.sizes() && host.strides() == device.strides() &&
                         host.storage_offset() == device.storage_offset();
      if (!same_layout || !storage.is_alias_of(device.storage())) point(device, storage, host);
    }
  }

  IValue to_device(const IValue& result) {
    return map_tensors(result, [&](const Tensor& tensor) {
      for (auto& [device, host] : tensors_) {
        if (host.is_same(tensor)) return device;
      }
      return targets_device() ? tensor_on(device_storage(tensor.storage()), tensor) : tensor;
    });
  }

 private:
  Tensor host_tensor(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    if (!target_) target_ = tensor.device();
    for (auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) return host;
    }
    return tensors_.emplace_back(tensor, tensor_on(host_storage(tensor.storage()), tensor)).second;
  }

  Storage host_storage(const Storage& storage) {
    for (auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) return host;
    }
    return storages_.emplace_back(storage, alias(storage, c10::kCPU)).second;
  }

  Storage device_storage(const Storage& storage) {
    for (auto& [device, host] : storages_) {
      if (host.is_alias_of(storage)) return device;
    }
    return storages_.emplace_back(alias(storage, *target_), storage).first;
  }

  std::optional<Device> target_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;  // On the device and on the host.
  std::vector<std::pair<Storage, Storage>> storages_;
};

bool is_one_of(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), op.operator_name().name) != names.end();
}

bool takes_indices(const c10::OperatorHandle& op) {
  return is_one_of(op, {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"});
}

// CUDA's kernels take nothing from the host but scalars to read, and indices.
void check_devices(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  if (is_one_of(op, {"aten::copy_", "aten::_foreach_copy_"})) return;
  bool takes_scalars = !is_one_of(op, {"aten::cat", "aten::stack"});
  std::optional<Device> seen;
  for (size_t place = 0; place < arguments.size(); ++place) {
    TORCH_CHECK(!arguments[place].isGenerator(), "Expected a 'cuda' generator in ", op.operator_name());
    const c10::AliasInfo* aliasing = op.schema().arguments()[place].alias_info();
    bool is_written = aliasing && aliasing->isWrite();
    map_tensors(arguments[place], [&](const Tensor& tensor) {
      bool is_scalar = takes_scalars && tensor.dim() == 0 && !is_written;
      bool is_index = takes_indices(op) && place == 1;
      if (tensor.is_cpu() && (is_scalar || is_index)) return tensor;
      if (!seen) seen = tensor.device();
      TORCH_CHECK(tensor.device() == *seen, "Expected all tensors to be on the same device, but ",
                  op.operator_name(), " found ", *seen, " and ", tensor.device());
      return tensor;
    });
  }
}

bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  if (is_one_of(op, {"aten::copy_"})) {
    bool non_blocking = arguments[2].toBool();
    return !non_blocking && arguments[0].toTensor().is_cpu() != arguments[1].toTensor().is_cpu();
  }
  if (takes_indices(op)) {  // A mask is counted on the host, and indices from there are copied.
    auto waits = [](const IValue& index) {
      if (!index.isTensor() || !index.toTensor().defined()) return false;
      return index.toTensor().is_cpu() || index.toTensor().scalar_type() == at::kBool;
    };
    return std::ranges::any_of(arguments[1].toListRef(), waits);
  }
  if (is_one_of(op, {"aten::repeat_interleave"})) return arguments.back().isNone();  // Its output_size.
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// The device has its own random numbers. While this lives, the CPU's kernels draw them.
class DeviceRandomness {
 public:
  DeviceRandomness() { swap(); }
  ~DeviceRandomness() { swap(); }
  static inline at::Generator generator = at::detail::createCPUGenerator();

 private:
  static void swap() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  size_t first = stack->size() - op.schema().arguments().size();
  auto arguments = c10::ArrayRef<IValue>(*stack).slice(first);
  check_devices(op, arguments);
  if (makes_host_wait(op, arguments)) Guard::note_sync();

  HostCall call;
  for (size_t place = first; place < stack->size(); ++place) (*stack)[place] = call.to_host((*stack)[place]);
  std::optional<DeviceRandomness> randomness;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  call.update_arguments();
  for (size_t place = first; place < stack->size(); ++place) (*stack)[place] = call.to_device((*stack)[place]);
}

// FSDP frees its gathered weights in place, and makes room for them again.
void resize_storage(Storage storage, int64_t bytes) {
  Storage fresh(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator());
  std::memset(fresh.mutable_data(), 0xff, bytes);  // NaN in every floating-point type.
  std::memcpy(fresh.mutable_data(), storage.data(), std::min<size_t>(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(borrow(fresh, storage.device()));
  storage.set_nbytes(bytes);
}

}  // namespace

namespace at {

// torch looks for this class by its name, once, so the library must be loaded before torch is imported.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool isPinnedPtr(const void*) const override { return true; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace c10d {

// DDP insists on a timer for its device.
struct IdleTimer : Timer {
  explicit IdleTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, IdleTimer)

}  // namespace c10d

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    // _to_copy is an allocation and a copy_, which are simulated.
    if (!op || name.getNamespace() != "aten" || name.name == "aten::_to_copy") continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

TORCH_LIBRARY(simulated, library) {
  library.def("host_alias", &host_alias);
  library.def("resize_storage", &resize_storage);
  library.def("generator", [] { return DeviceRandomness::generator; });
}
