#include <list>
#include <utility>

#include <poll.h>
#include <sys/socket.h>

#include <starling/runtime/node/hosting/model_discovery.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/admission/complaints.hpp>
#include <starling/runtime/transport/admission/limits.hpp>
#include <starling/runtime/transport/frames/frame_stream.hpp>
#include <starling/runtime/transport/sockets/socket_owner.hpp>
#include <starling/runtime/transport/sockets/socket_stream.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling {
namespace {

using clock = std::chrono::steady_clock;

constexpr int poll_milliseconds = 50;

class lobby {
public:
  lobby(const plan& run, const node_role& part)
      : run_(run), part_(part), self_{.node = part.hosted.front().name, .facts = run.facts()} {}

  int workers_needed() const {
    return roster(run_.cluster.workers(), run_.cluster.protocol.min_workers,
                  liveness_timing::of(run_.cluster.network), run_.training.guard.rows_needed())
        .needed(false);
  }

  int votes_needed() const { return run_.training.guard.votes_needed(workers_needed()); }
  size_t voters() const { return votes_.size(); }

  /// Waits briefly. Throws `shortage`.
  std::optional<model_description> attend() {
    while (!callers_.empty() && !has_free_descriptors(descriptors_reserved))
      callers_.pop_front();
    require_descriptors(descriptors_reserved, "for the workers' connections");
    std::vector<pollfd> watched{{.fd = part_.local_listener.get(), .events = POLLIN}};
    for (const auto& listener : part_.listeners)
      watched.push_back({.fd = listener.get(), .events = POLLIN});
    for (const auto& next : callers_)
      watched.push_back(next.socket.awaited());
    poll(watched.data(), watched.size(), poll_milliseconds);
    admit(part_.local_listener);
    for (const auto& listener : part_.listeners)
      admit(listener);
    held_bytes_ = 0;
    callers_.remove_if([&](caller& next) { return is_done_with(next); });
    return std::exchange(agreed_, std::nullopt);
  }

private:
  struct caller {
    caller(file_descriptor own, const wire::tls_context* tls, clock::time_point limit)
        : socket(std::move(own)), frames(socket, tls, false), deadline(limit) {}

    wire::socket_stream socket;
    wire::frame_stream frames;
    clock::time_point deadline;
    std::optional<std::string> objection; ///< To the caller's user, whatever the caller says.
  };

  void admit(const file_descriptor& listener) {
    auto socket = wire::accept_from(listener);
    if (!socket.is_open())
      return;
    const bool is_local = &listener == &part_.local_listener;
    auto objection = is_local || !(part_.tls || run_.cluster.network.insecure)
                         ? wire::objection_to_caller(socket.get())
                         : std::nullopt;
    if (is_local && objection)
      return;
    // Another user's caller is the first to be cut off, and else the oldest.
    const auto place = objection ? callers_.begin() : callers_.end();
    callers_
        .emplace(place, std::move(socket), part_.tls.get(),
                 clock::now() + run_.cluster.network.timeout)
        ->objection = std::move(objection);
    if (callers_.size() > wire::pending_allowed())
      callers_.pop_front();
  }

  bool is_done_with(caller& next) {
    try {
      const auto item = next.frames.is_ready() ? next.frames.read() : std::nullopt;
      if (item)
        hear(next, std::get<wire::greeting>(*item));
      const size_t own_bytes = next.frames.reader.buffered_bytes();
      held_bytes_ += own_bytes;
      return item || next.socket.has_ended() || clock::now() > next.deadline ||
             (held_bytes_ > wire::pending_bytes_max &&
              own_bytes > wire::pending_bytes_max / wire::pending_max);
    } catch (const wire::protocol_error& failure) {
      complaints_.warn(fmt::format("refused a caller: {}", failure.what()));
      next.frames.reply_to(failure);
    } catch (const std::runtime_error& objection) {
      complaints_.warn(fmt::format("refused a caller: {}", objection.what()));
      next.frames.write(wire::frame_kind::refusal, std::string_view(objection.what()));
    }
    return true;
  }

  void hear(caller& next, const wire::greeting& frame) {
    if (next.objection)
      throw std::runtime_error(*next.objection);
    if (frame.kind == wire::frame_kind::refusal)
      throw wire::protocol_error("it refuses this node: " +
                                 config::printable({frame.payload.data(), frame.payload.size()}));
    if (frame.kind == wire::frame_kind::request)
      next.frames.write(wire::frame_kind::refusal,
                        std::string_view("it is still waiting for its workers' model"));
    else
      count_vote(wire::decode_hello(frame.payload), next.frames.identity());
  }

  void count_vote(wire::hello theirs, const std::optional<std::string>& certified) {
    const auto& nodes = run_.cluster.nodes;
    const auto node = std::ranges::find(nodes, theirs.node, &config::node::name);
    if (certified && theirs.version == wire::protocol_version) {
      if (node == nodes.end())
        throw std::runtime_error(fmt::format("this node's file has no node {}", theirs.node));
      if (const auto objection =
              wire::objection_to_identity(*certified, node->name, node->shared_identity()))
        throw std::runtime_error(*objection);
    }
    const auto text = model_description::text_among(theirs.facts);
    std::erase_if(theirs.facts, [](const auto& item) { return item.topic == fact_topic::model; });
    if (const auto difference = first_difference(self_, theirs))
      throw std::runtime_error(*difference);
    if (!text || node == nodes.end() || node->workers.count == 0)
      return;
    model_description described(*text);
    votes_[theirs.node] = *text;
    if (std::ranges::count_if(votes_, [&](const auto& vote) { return vote.second == *text; }) >=
        votes_needed())
      agreed_ = std::move(described);
  }

  const plan& run_;
  const node_role& part_;
  wire::hello self_;
  std::list<caller> callers_;
  std::map<std::string, std::string> votes_; ///< By node.
  std::optional<model_description> agreed_;
  size_t held_bytes_ = 0;
  wire::complaints complaints_;
};

ending failure(std::string reason) {
  return {.status = run_status::failed, .reason = std::move(reason)};
}

} // namespace

std::variant<model_description, ending> await_description(const plan& run, const node_role& part,
                                                          const host_options& given) {
  lobby hall(run, part);
  const auto limit = run.cluster.network.join_timeout;
  const int workers = run.cluster.workers();
  logger().info("waiting up to {} for the workers' model", config::to_string(limit));
  for (const auto deadline = clock::now() + limit;
       clock::now() < deadline && std::cmp_less(hall.voters(), workers);) {
    try {
      if (auto agreed = hall.attend())
        return std::move(*agreed);
    } catch (const std::runtime_error& obstacle) {
      return failure(explained(obstacle));
    }
    if (auto request = given.stop_requested())
      return std::move(request->end);
    if (!given.parent)
      continue;
    const auto& gone = given.parent->notices();
    if (const auto& end = given.parent->end())
      return *end;
    if (workers - std::ssize(gone) < hall.workers_needed())
      return failure("too few workers are left to start, since " + gone.back().reason);
  }
  if (std::cmp_greater_equal(hall.voters(), hall.votes_needed()))
    return failure(
        fmt::format("workers may lie, so {} must have the same model, and they do not; build it "
                    "alike on all nodes, after torch.manual_seed with one seed",
                    hall.votes_needed()));
  return failure(
      fmt::format("waited {} for workers to bring the model; start them sooner, check this node's "
                  "address, or raise network.join_timeout",
                  config::to_string(limit)));
}

} // namespace starling
