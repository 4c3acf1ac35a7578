#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>
#include <caf/typed_response_promise.hpp>

#include <starling/actors/shell/actor.hpp>
#include <starling/runtime/api/handle_actor.hpp>

namespace starling {
namespace {

model_snapshot snapshot_of(const layout& tensors, int64_t step, weights values) {
  values.parameters = values.parameters.to({});
  model_snapshot result{.step = step};
  const auto slices = slices_of(tensors);
  for (auto part = slices.begin(); const auto& item : tensors) {
    const auto& flat = flat_tensor(values, item.home);
    const size_t first = (part++)->first_byte / size_of(flat.type());
    auto& own = result.tensors[item.name] = {.shape = item.shape};
    if (item.type->is_real)
      own.reals.assign(flat.data() + first, flat.data() + first + item.size());
    else
      own.integers.assign(flat.data<int64_t>() + first, flat.data<int64_t>() + first + item.size());
    for (const auto& alias : item.aliases)
      result.tensors[alias] = own;
  }
  return result;
}

class handle_actor : public caf::event_based_actor {
public:
  handle_actor(caf::actor_config& config, member who, std::shared_ptr<const plan> run,
               std::shared_ptr<model_slot> newest, std::function<void()> stop_node)
      : caf::event_based_actor(config),
        who_(who),
        plan_(std::move(run)),
        newest_(std::move(newest)),
        stop_node_(std::move(stop_node)) {}

  void on_exit() override {
    end_ = end_.value_or(run_end{});
    answer_snapshot_requests();
    subscribers_.clear();
    inner_ = nullptr;
  }

protected:
  caf::behavior make_behavior() override {
    set_down_handler([this](const caf::down_msg& gone) {
      std::erase_if(subscribers_,
                    [&](const subscribe& next) { return next.listener == gone.source; });
    });
    return {
        [this](get_snapshot) {
          auto answer = snapshot_requests_.emplace_back(make_response_promise());
          answer_snapshot_requests();
          return answer;
        },
        [this](const subscribe& request) { add(request); },
        [this](leave_run) { leave(); },
        [this](set_learning_rate order) { forward(caf::make_message(order)); },
        [this](set_gossip order) { forward(caf::make_message(order)); },
        [this](const attachment& found) {
          inner_ = found.inner;
          for (auto& order : std::exchange(pending_orders_, {}))
            forward(std::move(order));
        },
        [this](const model_update& update) {
          answer_snapshot_requests();
          for (const auto& [listener, every] : subscribers_)
            if (every > 0 && update.step / every > last_step_ / every)
              caf::anon_send(listener, update);
          last_step_ = update.step;
        },
        [this](const run_event& news) {
          for (const auto& next : subscribers_)
            caf::anon_send(next.listener, news);
        },
        [this](const run_end& end) {
          end_ = end;
          answer_snapshot_requests();
          for (const auto& next : std::exchange(subscribers_, {}))
            caf::anon_send(next.listener, end);
        },
    };
  }

private:
  void add(const subscribe& request) {
    if (end_) {
      caf::anon_send(request.listener, *end_);
    } else if (request.listener) {
      monitor(request.listener);
      subscribers_.push_back(request);
    }
  }

  void forward(caf::message order) {
    if (inner_)
      caf::anon_send(inner_, std::move(order));
    else if (!end_)
      pending_orders_.push_back(std::move(order));
  }

  void leave() {
    const bool is_worker = who_.kind == role::worker;
    if (!inner_)
      stop_node_();
    else if (is_worker)
      caf::anon_send(inner_, halt{{.reason = "it was told to", .has_quit = true}});
    else
      caf::anon_send(inner_, halt{{.status = run_status::interrupted}, true});
  }

  void answer_snapshot_requests() {
    if (snapshot_requests_.empty())
      return;
    std::unique_lock lock(newest_->mutex);
    const int64_t step = newest_->step;
    const auto values = newest_->values;
    lock.unlock();
    if (step == 0 && !end_)
      return;
    for (auto& request : std::exchange(snapshot_requests_, {})) {
      if (step > 0)
        request.deliver(snapshot_of(plan_->tensors, step, values));
      else
        request.deliver(caf::make_error(caf::sec::runtime_error,
                                        to_string(who_) + " has ended without a step"));
    }
  }

  member who_;
  std::shared_ptr<const plan> plan_;
  std::shared_ptr<model_slot> newest_;
  std::function<void()> stop_node_;
  caf::actor inner_;
  std::vector<caf::message> pending_orders_;
  std::vector<caf::response_promise> snapshot_requests_;
  std::vector<subscribe> subscribers_;
  int64_t last_step_ = 0;
  std::optional<run_end> end_;
};

} // namespace

caf::actor spawn_handle_actor(caf::actor_system& system, member who,
                              std::shared_ptr<const plan> run, std::shared_ptr<model_slot> newest,
                              std::function<void()> stop_node) {
  return system.spawn<handle_actor>(who, std::move(run), std::move(newest), std::move(stop_node));
}

} // namespace starling
