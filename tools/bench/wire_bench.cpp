#include <semaphore>

#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/transport/routes/endpoint.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {
namespace {

using shared_tls = std::shared_ptr<const wire::tls_context>;

constexpr auto far_end = member::server(0);
constexpr auto near_end = member::worker(0);

std::array<shared_tls, 2> throwaway_credentials() {
  auto folder = (std::filesystem::temp_directory_path() / "starling-XXXXXX").string();
  if (mkdtemp(folder.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "cannot make " + folder);
  const auto authority = wire::credential_files::in(folder, config::authority_name);
  wire::make_authority(authority);
  const auto issue = [&](member who) {
    const auto files = wire::credential_files::in(folder, to_string(who));
    wire::issue_certificate(authority, files, to_string(who), 1);
    return std::make_shared<const wire::tls_context>(authority.certificate, files);
  };
  std::array both{issue(near_end), issue(far_end)};
  std::filesystem::remove_all(folder);
  return both;
}

/// Two endpoints, of which the far one sends back what it gets.
class echo {
public:
  echo(tensor payload, const std::array<shared_tls, 2>& tls, wire::local_way way)
      : payload_(std::move(payload)) {
    auto far = settings_for(far_end, near_end, tls[1]);
    far.near = way;
    far.listeners = wire::listen_on({.host = "127.0.0.1"});
    far.deliver = [this](const packet& message) {
      if (const auto* arrived = std::get_if<push>(&message))
        far_.value().carry(model{.head = {far_end, near_end}, .values = {arrived->gradient}});
    };
    auto near = settings_for(near_end, far_end, tls[0]);
    near.remotes[0].dial_at = {"127.0.0.1", wire::port_of(far.listeners[0])};
    near.deliver = [this](const packet& message) {
      if (std::holds_alternative<model>(message))
        returned_.release();
    };
    far_.emplace(far_system_.get(), std::move(far)).open();
    near_.emplace(near_system_.get(), std::move(near)).open();
  }

  void round_trip() {
    near_.value().carry(push{.head = {near_end, far_end}, .gradient = payload_});
    if (!returned_.try_acquire_for(std::chrono::minutes(1)))
      throw std::runtime_error("the wire did not answer on loopback within a minute");
  }

private:
  wire::endpoint_settings settings_for(member self, member other, shared_tls tls) const {
    return {.self = {.node = to_string(self)},
            .remotes = {{.name = to_string(other),
                         .members = {other},
                         .tensor_bytes_max = payload_.size_bytes()}},
            .tls = std::move(tls),
            .timing = liveness_timing::of({}),
            .is_local = [self](member who) { return who == self; },
            .dial_outcome = [](const std::string&, const wire::dial_status&) {}};
  }

  tensor payload_;
  // An actor system each gives the two ends their own I/O threads, as two processes would have.
  own_actor_system near_system_;
  own_actor_system far_system_;
  std::binary_semaphore returned_{0};
  std::optional<wire::endpoint> far_;
  std::optional<wire::endpoint> near_;
};

} // namespace

std::vector<timing> time_wire(const options& given) {
  const auto payload = tensor::zeros(static_cast<size_t>(given.parameters));
  echo plain(payload, {}, wire::local_way::none);
  echo secured(payload, throwaway_credentials(), wire::local_way::none);
  echo sharing(payload, {}, wire::local_way::memory);
  return race({{.name = "the wire, there and back", .work = [&] { plain.round_trip(); }},
               {.name = "the same under TLS", .work = [&] { secured.round_trip(); }},
               {.name = "the same in shared memory", .work = [&] { sharing.round_trip(); }}});
}

} // namespace starling::bench
