// A stand-in accelerator. Its tensors lie in host memory and run the CPU's kernels, but it keeps a
// card's rules: mixing devices raises, and each time the host would wait for the card is counted.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>

#include <chrono>
#include <map>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto KIND = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex CARDS = 4;
static thread_local DeviceIndex current = 0;
static thread_local c10::StreamId current_stream = 0;
static std::atomic<long> waits;
static at::Generator generator = at::detail::createCPUGenerator();

extern "C" long count_waits() { return waits; }

// ---------------------------------------------- Memory ----------------------------------------------

static struct Memory : c10::DeviceAllocator {
  static inline std::mutex lock;
  static inline std::map<void*, size_t> sizes;
  static inline int64_t used, peak;

  c10::DataPtr allocate(size_t size) override {
    void* data = size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
    std::memset(data, 0xff, size);  // NaN, for code that reads what it never wrote
    std::lock_guard held(lock);
    peak = std::max(peak, used += sizes[data] = size);
    return {data, data, &release, Device(KIND, current)};
  }
  static void release(void* data) {
    std::lock_guard held(lock);
    used -= sizes[data];
    sizes.erase(data);
    std::free(data);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = used;
    stats.allocated_bytes[0].peak = peak;
    return stats;
  }
  void resetPeakStats(DeviceIndex) override { peak = used; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
} memory;

static struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
  DeviceIndex deviceCount() const override { return CARDS; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void*) const override { return false; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return generator; }
} hooks;

// ----------------------------------------- Streams and events ----------------------------------------

struct Event {
  std::chrono::steady_clock::time_point time;
  long waits_before;  // any later wait has seen it complete
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return KIND; }
  DeviceIndex deviceCount() const noexcept override { return CARDS; }
  Device getDevice() const override { return {KIND, current}; }
  void uncheckedSetDevice(Device to) const noexcept override { current = to.has_index() ? to.index() : current; }
  void setDevice(Device to) const override { uncheckedSetDevice(to); }
  Device exchangeDevice(Device to) const override {
    Device before = getDevice();
    setDevice(to);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::UNSAFE, device, current_stream); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::UNSAFE, device, 0); }
  Stream getNewStream(Device device, int) const override { return Stream(Stream::UNSAFE, device, 1); }
  Stream exchangeStream(Stream to) const override {
    return Stream(Stream::UNSAFE, to.device(), std::exchange(current_stream, to.id()));
  }
  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    delete static_cast<Event*>(*event);
    *event = new Event{std::chrono::steady_clock::now(), waits};
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void* event) const override { return static_cast<Event*>(event)->waits_before < waits; }
  void synchronizeEvent(void* event) const override { waits += !queryEvent(event); }
  void synchronizeStream(const Stream&) const override { waits++; }
  void synchronizeDevice(const DeviceIndex) const override { waits++; }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "an event was read before it was known to be complete");
    auto between = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(between).count();
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
static bool registered = (c10::SetAllocator(KIND, &memory), at::RegisterPrivateUse1HooksInterface(&hooks), true);

// --------------------------------------------- Operations --------------------------------------------

static Tensor view(c10::Storage storage, const Tensor& like) {
  auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return made;
}

// The same memory as a CPU tensor. If a kernel grows it, it moves.
static Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  c10::DataPtr data(tensor.storage().mutable_data(), c10::kCPU);
  return view({{}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true}, tensor);
}

static c10::DataPtr copied_to_card(const Tensor& tensor) {
  auto data = memory.allocate(tensor.storage().nbytes());
  std::memcpy(data.get(), tensor.storage().data(), tensor.storage().nbytes());
  return data;
}

static c10::IValue each_tensor(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, each_tensor(list.get(i), function));
  return list;
}

static void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const bool indexes = schema.name() == "aten::index" || schema.name().find("index_put") != std::string::npos;
  bool waited = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !indexes);
  std::vector<std::pair<Tensor, Tensor>> pairs;  // on the card, on the host
  std::optional<Device> card;
  auto slot = stack->end() - schema.arguments().size();
  for (const auto& argument : schema.arguments()) {
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    if (slot->isDevice()) *slot = Device(c10::kCPU);
    *slot = each_tensor(*slot, [&](const Tensor& tensor) {
      const bool index = indexes && argument.name() == "indices";
      waited |= index && (tensor.is_cpu() || tensor.scalar_type() == at::kBool);
      if (tensor.is_cpu() && (index || (!tensor.dim() && !written))) return tensor;
      TORCH_CHECK(
          !tensor.is_cpu() && card.value_or(tensor.device()) == tensor.device(),
          "Expected all tensors to be on the same device, but ", schema.name(), " got ", argument.name(),
          " on ", tensor.device());
      card = tensor.device();
      return pairs.emplace_back(tensor, on_host(tensor)).second;
    });
    ++slot;
  }
  waits += waited;
  c10::OptionalDeviceGuard on_that_card(card);

  auto swap_generators = [&, host = at::detail::getDefaultCPUGenerator()]() mutable {
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return;
    auto state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  };
  swap_generators();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  swap_generators();

  for (auto& [ours, host] : pairs) {  // what was resized
    if (host.storage().data() != ours.storage().data()) {
      ours.storage().set_data_ptr_noswap(copied_to_card(host));
      ours.storage().set_nbytes(host.storage().nbytes());
    }
    if (host.sizes() != ours.sizes() || host.strides() != ours.strides())
      ours.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  for (slot = stack->end() - schema.returns().size(); slot != stack->end(); ++slot) {
    *slot = each_tensor(*slot, [&](const Tensor& result) {
      for (auto& [ours, host] : pairs)
        if (result.is_same(host)) return ours;
      for (auto& [ours, host] : pairs)
        if (result.is_alias_of(host)) return view(ours.storage(), result);
      return view({{}, result.storage().nbytes(), copied_to_card(result), &memory, true}, result);
    });
  }
}

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  waits += to.is_cpu() != from.is_cpu() && !non_blocking && to.numel();
  on_host(to).copy_(on_host(from));
  return to;
}

static Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "a storage on ", storage.device(), " for ", self.device());
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride.empty() ? c10::contiguous_strides(size) : stride, offset);
  return self;
}

using Dtype = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Where = std::optional<Device>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

static Tensor empty(at::IntArrayRef size, Dtype dtype, Layout, Where where, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard there(where);
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Dtype dtype, Layout, Where where, std::optional<bool>) {
  c10::OptionalDeviceGuard there(where);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(dtype));
}

TORCH_LIBRARY(standin, m) {
  m.def("get_rng_state", [] { return generator.get_state(); });
  m.def("set_rng_state", [](const Tensor& state) { generator.set_state(state); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", [](Tensor& self, c10::Storage storage) -> Tensor& {
    return set_storage(self, storage, 0, {int64_t(storage.nbytes() / self.itemsize())}, {});
  });
  // So that `module.to()` keeps its parameters, and their ties, as it does for CUDA.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
  m.impl("record_stream", [](Tensor&, Stream) {});
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm"})  // torch would decompose them
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {  // as CUDA has them, for what the tests' models use
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(nll_loss, fp32)  // the log-softmax before it stays in half precision
}
