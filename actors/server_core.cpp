#include <starling/actors/server_core.hpp>

namespace starling {

server_core::server_core(server_setup setup)
    : out(std::move(setup.out)),
      host(std::move(setup.host)),
      beat(setup.beat),
      workers(setup.training.workers, setup.min_workers, beat, setup.training.guard.rows_needed()),
      servers(roster::of_servers(setup.servers, out.self(), beat)),
      training(std::move(setup.training), std::move(setup.start)),
      application(setup.application) {
  if (setup.resume_from)
    restore(*setup.resume_from);
}

std::optional<int> server_core::first_scorer() const {
  const auto found = std::ranges::find_if(scorers, [&](int rank) { return workers.is_live(rank); });
  return found == scorers.end() ? std::nullopt : std::optional(*found);
}

void server_core::tell_live(const roster& whom, const packet& message) {
  for (const auto other : whom.live_others())
    out.send(other, message);
}

void server_core::announce(member subject, std::string kind, std::string text,
                           bool is_trouble) const {
  host->happened({.kind = std::move(kind),
                  .subject = subject,
                  .text = std::move(text),
                  .is_trouble = is_trouble});
}

saved_state server_core::save() const {
  auto state = training.save();
  workers.save(state);
  state.put("bytes_down", {static_cast<int64_t>(bytes_down())});
  host->stamp(rank(), state);
  return state;
}

void server_core::checkpoint() {
  checkpoint_step = training.version();
  host->checkpointed(out.self(), save());
}

void server_core::restore(const saved_state& in) {
  training.restore(in);
  workers.restore(in);
  bytes_down_offset_ = static_cast<uint64_t>(in.number("bytes_down")) - out.bytes_sent();
}

} // namespace starling
