#include <mutex>

#include <ATen/Context.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>

#include <starling/config/text.hpp>
#include <starling/runtime/training/models/networks.hpp>

namespace starling {
namespace {

/// Dropout and its like can only draw from LibTorch's global generator. So one thread at a time
/// locks the generator, seeds it for its batch, and restores it afterwards.
class seeded_turn {
public:
  seeded_turn(at::Device where, uint64_t seed)
      : turn_(turns()),
        generator_(at::globalContext().defaultGenerator(where)),
        before_(generator_.get_state()) {
    generator_.set_current_seed(seed);
  }

  seeded_turn(const seeded_turn&) = delete;
  seeded_turn& operator=(const seeded_turn&) = delete;
  ~seeded_turn() { generator_.set_state(before_); }

private:
  static std::mutex& turns() {
    static std::mutex one;
    return one;
  }

  std::scoped_lock<std::mutex> turn_;
  at::Generator generator_;
  at::Tensor before_;
};

/// LibTorch puts a stack trace after its cause, and TorchScript one before it.
std::string cause_of(const std::exception& failure) {
  const auto* native = dynamic_cast<const c10::Error*>(&failure);
  std::string_view text = native != nullptr ? native->msg() : std::string_view(failure.what());
  text = text.substr(0, text.find_last_not_of("\n ") + 1);
  return config::printable(native != nullptr ? text.substr(0, text.find('\n'))
                                             : text.substr(text.rfind('\n') + 1));
}

torch::jit::Module module_in(const std::filesystem::path& path, at::Device where) {
  if (!is_regular_file(path))
    throw std::runtime_error(fmt::format("there is no file {}; correct the path", path.string()));
  try {
    return torch::jit::load(path.string(), where);
  } catch (const std::exception& failure) {
    throw std::runtime_error(
        fmt::format("it is cut off, or is not TorchScript; write it with "
                    "torch.jit.script(model).save(path) ({})",
                    cause_of(failure).substr(0, 120)));
  }
}

class scripted_network : public network {
public:
  scripted_network(const workload& task, at::Tensor sample)
      : module_(module_in(task.model.path, sample.device())), sample_(std::move(sample)) {
    for (const auto& item : module_.named_parameters())
      binding_.add_parameter(item.name, item.value);
    for (const auto& item : module_.named_buffers())
      binding_.add_buffer(item.name, item.value);
    if (binding_.parameters().empty())
      throw std::runtime_error("it has nothing to train; export it without freezing it");
    check_it_has_modes();
    const auto first = binding_.values();
    try_out(*task.data);
    binding_.load(first);
  }

  module_binding bind() override { return binding_; }

  at::Tensor predict(const at::Tensor& inputs, bool trains, uint64_t seed) override {
    return call(inputs, trains, seed);
  }

private:
  at::Tensor call(const at::Tensor& inputs, bool trains, uint64_t seed) {
    // An optimised graph replaces the first after some calls, and may round otherwise.
    const torch::jit::GraphOptimizerEnabledGuard as_written(false);
    const seeded_turn draws(inputs.device(), seed);
    const auto type = binding_.parameters().front().scalar_type();
    module_.train(trains);
    c10::IValue outputs;
    try {
      outputs = module_.forward({inputs.is_floating_point() ? inputs.to(type) : inputs});
    } catch (const std::exception& failure) {
      throw std::runtime_error(fmt::format(
          "the model fails on {} inputs of shape [{}] ({}); make it and the data fit each other",
          inputs.is_floating_point() ? "real" : "integer", fmt::join(inputs.sizes(), ", "),
          cause_of(failure)));
    }
    if (!outputs.isTensor())
      throw std::runtime_error(
          fmt::format("the model returns a {}; return one tensor", outputs.tagKind()));
    return outputs.toTensor().to(at::kFloat);
  }

  void check_it_has_modes() const {
    const auto forward = module_.find_method("forward");
    if (!forward)
      throw std::runtime_error("it has no forward method; export an nn.Module that has one");
    const auto graph = forward->graph()->copy();
    torch::jit::Inline(*graph);
    const auto code = graph->toString(false);
    const auto has = [&](const char* word) { return code.find(word) != code.npos; };
    if ((has("dropout(") || has("batch_norm(")) && !has(R"(name="training")"))
      throw std::runtime_error(
          "its dropout or BatchNorm cannot switch between training and evaluation, as after "
          "torch.jit.trace; use torch.jit.script");
  }

  /// TorchScript keeps no momentum that could be read, so it is measured: two passes over one batch
  /// leave two running means as far apart as they began, less the share that was replaced.
  void try_out(const dataset& data) {
    const torch::NoGradGuard no_gradients;
    std::map<std::string, at::Tensor> buffers;
    for (const auto& item : module_.named_buffers())
      buffers[item.name] = item.value;
    constexpr std::string_view suffix = "running_mean";
    constexpr double gap = 64;
    std::map<std::string, double> left;
    for (const double start : {gap, 0.0}) {
      for (const auto& [name, values] : buffers)
        if (name.ends_with(suffix))
          values.fill_(start);
        else if (name.ends_with("num_batches_tracked"))
          values.fill_(1'000'000); // A mean of all batches then shows as no momentum.
      check_outputs(call(sample_, true, 0), data);
      for (const auto& [name, values] : buffers)
        if (name.ends_with(suffix))
          left[name] += (start > 0 ? 1 : -1) * values.to(at::kDouble).mean().item<double>() / gap;
    }
    for (const auto& [name, share] : left)
      binding_.set_momentum(name.substr(0, name.size() - suffix.size()),
                            std::round(1000 * (1 - share)) / 1000);
    for (const auto& item : module_.named_buffers())
      if (!item.value.is_same(buffers.at(item.name)))
        throw std::runtime_error(
            fmt::format("the model replaces its buffer {}; change it in place", item.name));
  }

  void check_outputs(const at::Tensor& outputs, const dataset& data) const {
    const int64_t rows = sample_.size(0);
    const auto given = fmt::format("the model gives outputs of shape [{}] for {} examples",
                                   fmt::join(outputs.sizes(), ", "), rows);
    if (data.classes == 0 && outputs.numel() != rows)
      throw std::runtime_error(given +
                               ", whose targets are one real number each; return one, or "
                               "save classes as int64");
    if (data.classes > 0 &&
        (outputs.dim() != 2 || outputs.size(0) != rows || outputs.size(1) < data.classes))
      throw std::runtime_error(
          fmt::format("{}, and the labels go up to {}; return a score for each class, and number "
                      "those from 0",
                      given, data.classes - 1));
  }

  torch::jit::Module module_;
  at::Tensor sample_;
  module_binding binding_;
};

} // namespace

std::shared_ptr<network> load_torchscript(const workload& task, const at::Tensor& sample) {
  return std::make_shared<scripted_network>(task, sample);
}

} // namespace starling
