#include <starling/actors/worker/server_replica.hpp>
#include <starling/actors/worker/stream_session.hpp>
#include <starling/actors/worker/streamer.hpp>
#include <starling/actors/worker/worker_machine.hpp>

namespace starling {
namespace {

/// Trains on while its fragments are under way.
class stream_worker : public worker {
public:
  explicit stream_worker(worker_setup setup) : worker(std::move(setup)) {
    auto session = std::make_unique<stream_session>(setup_, comm_);
    jobs_ = session.get();
    session_ = std::move(session);
    for (size_t index = 0; fragments_ && index < stream_.fragments.size(); ++index)
      replica_settings_.push_back(setup_.streamed.value().of_fragment(index));
  }

private:
  void take(const fragment_call& call) override { streamer_.take(call); }
  void take(contribution result) override { streamer_.take(std::move(result)); }

  void take(saved_loop saved) override {
    if (saved.is_parting)
      streamer_.take_parting(saved);
    else
      exchange_.pass_on(std::move(saved.state));
  }

  void work() override {
    while (auto next = session_->next_job()) {
      if (!fragments_ || complete(*next))
        streamer_.take(std::move(*next));
      else
        jobs_->ask_again(next->stream.fragment);
    }
    if (session_->take_checkpoint_notice())
      checkpoint();
    streamer_.advance();
    if (streamer_.has_started() && current() == phase::waiting)
      enter(phase::training);
    for (auto& next : streamer_.take_pushes()) {
      if (fragments_)
        queued_.insert_or_assign(next.seq, std::move(next));
      else
        session_->submit(std::move(next));
    }
    if (fragments_)
      follow_exchange();
  }

  /// Gives a job the values that the server has left out, if this worker can.
  bool complete(job& work) {
    const uint8_t index = work.stream.fragment;
    auto& values = work.values.parameters;
    const auto& [staged, optimizer] = work.exchanged;
    if (!staged) {
      replicas_.erase(index);
      replicas_.try_emplace(index, replica_settings_.at(index), values.to(setup_.where), optimizer);
      return true;
    }
    const auto mean = fragments_.value().take_aggregate(staged->attempt);
    if (mean)
      values = replicas_.at(index).step(*mean, *staged);
    return mean.has_value();
  }

  // Owners sum one round at a time, so a push waits here until its round is the open one.
  void follow_exchange() {
    const int64_t open = session_->round();
    if (std::exchange(exchanged_round_, open) != open)
      fragments_.value().begin(open);
    queued_.erase(queued_.begin(), queued_.lower_bound(open));
    if (!jobs_->has_asked_for(open))
      return;
    if (auto next = queued_.extract(open)) {
      send_in_fragments(next.mapped(), stream_.fragments[stream_.index_of(open)].place.size, true);
      session_->submit(std::move(next.mapped()));
    }
  }

  void checkpoint() override { streamer_.checkpoint(); }
  bool wind_down() override { return streamer_.part(); }

  const stream_settings& stream_ = setup_.streamed.value().streaming.value();
  streamer streamer_{setup_, own_trainer(), comm_, now()};
  stream_session* jobs_;
  // The rest is for a partitioned exchange.
  std::vector<training_settings> replica_settings_;
  std::map<uint8_t, server_replica> replicas_;
  std::map<int64_t, push> queued_;
  int64_t exchanged_round_ = 0;
};

} // namespace

std::unique_ptr<state_machine> make_stream_worker(worker_setup setup) {
  return std::make_unique<stream_worker>(std::move(setup));
}

} // namespace starling
