#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <starling/join.hpp>
#include <starling/runtime/api/source.hpp>
#include <starling/runtime/node/loop/loop_host.hpp>
#include <starling/runtime/storage/checkpoints/script_check.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/training/models/module_binding.hpp>

namespace starling {
namespace {

module_binding binding_of(const torch::nn::Module& model) {
  module_binding binding;
  try {
    binding = module_binding(model);
  } catch (const std::runtime_error& flaw) {
    throw setup_error(flaw.what());
  }
  if (binding.parameters().empty())
    throw setup_error("the model has nothing to train; register its parameters");
  return binding;
}

host_options options_for_node(const cluster_source& cluster, std::optional<std::string> name) {
  auto options = options_of(cluster);
  options.name = std::move(name);
  options.script = digests_of_this_program();
  return options;
}

loop_host::local_model local_model_of(const module_binding& binding) {
  loop_host::local_model model{.describe = [&binding] { return binding.description(); }};
  std::map<const void*, size_t> places; // By the tensor's identity.
  for (const auto& item : binding.frozen()) {
    const auto& values = item.second;
    const auto [place, is_new] = places.emplace(values.unsafeGetTensorImpl(), model.frozen.size());
    if (is_new)
      model.frozen.push_back(
          {.shape = values.sizes().vec(),
           .type = std::string(c10::getDtypeNames(values.scalar_type()).first),
           .load = [values](std::span<char> bytes) {
             values.copy_(at::from_blob(bytes.data(), values.sizes(), values.scalar_type()));
           }});
    model.frozen[place->second].names.push_back(item.first);
  }
  return model;
}

} // namespace

class participant::state {
public:
  state(const cluster_source& cluster, const torch::nn::Module& model,
        std::optional<std::string> name)
      : binding_(binding_of(model)),
        place_({.options = options_for_node(cluster, std::move(name)),
                .first = binding_.values(),
                .model_device = from_torch(binding_.parameters().front().device())},
               local_model_of(binding_)) {
    receive();
    seat = place_.mailbox().place();
    if (const auto threads = terms().threads)
      configure_libtorch(static_cast<int>(*threads));
  }

  const loop_host::terms& terms() const { return place_.agreed(); }

  void contribute(double loss, int64_t examples) {
    std::vector<at::Tensor> gradients(binding_.parameters().size());
    std::ranges::transform(binding_.parameters(), gradients.begin(),
                           [](const at::Tensor& own) { return own.grad(); });
    auto result = binding_.contribution_of(gradients, work.values.buffers, seat.kernels,
                                           terms().may_be_stale);
    auto& unused = result.how.unused;
    if (unused.size() == gradients.size())
      throw setup_error("no parameter has a gradient; call backward() before step()");
    for (size_t index = 0; terms().has_memory && index < gradients.size(); ++index)
      if (gradients[index].defined())
        ever_used_.insert(static_cast<int64_t>(index));
    std::erase_if(unused, [&](int64_t index) { return ever_used_.contains(index); });
    result.examples = examples;
    result.loss = loss;
    result.id = work.id;
    result.took = std::chrono::steady_clock::now() - loaded_at_;
    place_.mailbox().send(std::move(result));
    receive();
  }

  void send(metrics_record content) const { place_.mailbox().send(std::move(content)); }

  void close() {
    if (!is_running)
      return;
    place_.retire();
    do
      receive();
    while (is_running);
  }

  void abandon() {
    place_.stop({.end = {run_status::failed, "its loop has thrown", true}, .may_be_back = true});
    while (!place_.mailbox().is_over())
      place_.mailbox().next(patience);
  }

  bool is_running = false;
  assignment work; ///< Without its parameters.
  loop_mailbox::seat seat;

private:
  /// Only between two looks: it is the node that limits each wait.
  static constexpr duration patience = std::chrono::seconds(1);

  /// Loads the next values to train from, or the result.
  void receive() {
    is_running = false;
    for (const auto& own : binding_.parameters())
      own.mutable_grad().reset();
    while (!is_running && !place_.mailbox().is_over()) {
      auto next = place_.mailbox().next(patience);
      if (!next || next->what == assignment::purpose::score)
        continue;
      work = std::move(*next);
      binding_.load(work.values);
      work.values.parameters = {};
      loaded_at_ = std::chrono::steady_clock::now();
      is_running = work.what == assignment::purpose::train;
    }
    if (is_running)
      return;
    const auto& [end, is_mistake] = place_.result();
    if (is_mistake)
      throw setup_error(end.reason);
    if (end.status != run_status::finished)
      throw run_error(end.reason_or_status());
  }

  module_binding binding_;
  loop_host place_;
  std::set<int64_t> ever_used_;
  std::chrono::steady_clock::time_point loaded_at_;
};

participant::participant(std::unique_ptr<state> own) : state_(std::move(own)) {}

participant::participant(participant&&) noexcept = default;

participant::~participant() {
  try {
    if (state_ && std::uncaught_exceptions() > 0)
      state_->abandon();
    else if (state_)
      state_->close();
  } catch (const std::exception& failure) {
    logger().error("{}", failure.what());
  }
}

int participant::rank() const {
  return state_->seat.rank;
}

int participant::world_size() const {
  return state_->terms().trainers;
}

bool participant::running() const {
  return state_->is_running;
}

int64_t participant::steps() const {
  return state_->work.step;
}

int64_t participant::batches() const {
  return state_->work.batch;
}

bool participant::step(double loss, int64_t examples) {
  if (examples < 0 || examples > INT32_MAX)
    throw setup_error(fmt::format("examples is {}; give the size of the batch, or 0", examples));
  if (running())
    state_->contribute(loss, examples);
  return running();
}

void participant::log(const std::map<std::string, double>& metrics) const {
  metrics_record content{.step = steps()};
  for (const auto& [name, value] : metrics) {
    if (metrics.size() > metrics_record::metrics_max || name.size() > metric::name_bytes_max ||
        name == "step" || name == "seconds" || name == "actor" || name == "event")
      throw setup_error(
          fmt::format("log up to {} metrics, with names of up to {} bytes other than "
                      "step, seconds, actor and event",
                      metrics_record::metrics_max, metric::name_bytes_max));
    content.metrics.push_back({name, {value}});
  }
  state_->send(std::move(content));
}

void participant::close() {
  state_->close();
}

participant join(const cluster_source& cluster, torch::nn::Module& model,
                 std::optional<std::string> node) {
  return participant(std::make_unique<participant::state>(cluster, model, std::move(node)));
}

} // namespace starling
