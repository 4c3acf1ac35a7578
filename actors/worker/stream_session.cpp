#include <starling/actors/worker/stream_session.hpp>

namespace starling {

stream_session::stream_session(const worker_setup& setup, communicator& comm)
    : primary_follower(setup, comm) {
  const auto& run = setup.streamed.value();
  for (const auto& next : run.streaming.value().fragments)
    lanes_.push_back({.codecs = {run.of_fragment(lanes_.size()).compressed, next.place.size},
                      .sizes = {next.place.size}});
  lanes_.back().sizes.real_buffers = setup.sizes.real_buffers;
  lanes_.back().sizes.integer_buffers = setup.sizes.integer_buffers;
}

void stream_session::forget_term() {
  for (auto& own : lanes_) {
    own.newest_seq = 0;
    own.held = {};
  }
  jobs_.clear();
  open_round_ = 0;
}

void stream_session::ask_again(uint8_t fragment) {
  auto& own = lanes_.at(fragment);
  own.newest_seq = 0;
  comm_.send(primary(), pull{.held = own.held.serial, .lacks_model = true, .fragment = fragment});
}

void stream_session::take(model message) {
  if (!message.stream || message.stream->fragment >= lanes_.size()) {
    fail_for_shape();
    return;
  }
  const uint8_t fragment = message.stream->fragment;
  auto& own = lanes_[fragment];
  if (message.seq <= own.newest_seq)
    return;
  const bool is_staged = message.exchanged.staged.has_value();
  if (is_staged ? message.seq != own.newest_seq + std::ssize(lanes_)
                : message.base != 0 && message.base != own.held.serial) {
    ask_again(fragment);
    return;
  }
  if (!own.sizes.fit(message.values.buffers) ||
      !(is_staged ? setup_.with_fragments.has_value()
                  : own.held.follow(message, own.codecs, own.sizes.parameters))) {
    fail_for_shape();
    return;
  }
  if (own.held.serial != 0) // The server builds its next change on it.
    comm_.send(primary(), pull{.held = own.held.serial, .fragment = fragment});
  comm_.abandon<push>(primary(), message.lane());
  note_checkpoint(message.checkpoint);
  own.newest_seq = message.seq;
  open_round_ = std::max(open_round_, message.stream->open_round);
  jobs_.push_back({.known = {.next_seq = message.seq, .kept_seq = message.kept_seq},
                   .version = message.version,
                   .values = std::move(message.values),
                   .wants_score = message.wants_score,
                   .brief = std::move(message.loop),
                   .exchanged = std::move(message.exchanged),
                   .stream = *message.stream});
}

std::optional<job> stream_session::next_job() {
  if (jobs_.empty())
    return std::nullopt;
  auto next = std::move(jobs_.front());
  jobs_.pop_front();
  return next;
}

void stream_session::submit(push result) {
  if (has_asked_for(result.seq))
    comm_.send(primary(), std::move(result));
}

} // namespace starling
