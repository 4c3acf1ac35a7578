#include <utility>

#include <starling/actors/server/median_replication.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling {

median_replication::median_replication(pipeline& training, communicator& comm,
                                       const config::replication_table& settings)
    : replication(training, comm),
      settings_(settings),
      quorum_(comm.members().size(role::server) - settings.byzantine),
      theirs_{{share::content::model, {}}, {share::content::gradient, {}}},
      votes_(settings.byzantine) {}

// -- Messages -------------------------------------------------------------------------------------

void median_replication::meet(const view_change& change) {
  if (change.has_restarted) {
    for (auto& [what, collected] : theirs_)
      collected.forget(change.who.rank);
    votes_.forget(change.who.rank);
    sent_steps_.erase(change.who);
  }
  // Shares go only to live servers, so this one may have missed the last.
  if (const auto& own = own_[share::content::gradient]; own.step > 0)
    comm_.send(change.who, own);
}

void median_replication::hear(const packet& message) {
  const auto from = head_of(message).from;
  if (const auto* theirs = std::get_if<share>(&message))
    take(*theirs);
  else if (const auto* vote = std::get_if<stop>(&message))
    votes_.add(*vote);
  else if (const auto* request = std::get_if<catch_up_request>(&message);
           request != nullptr && training_.version() >= std::max<int64_t>(1, request->step))
    send_model_unless_sent(from);
}

void median_replication::take(const share& message) {
  const auto& own = training_.model();
  const auto collected = theirs_.find(message.what);
  const auto& [values, buffers] = message.values;
  const auto sizes =
      message.what == share::content::model ? flat_sizes::of(own) : training_.gradient_sizes();
  if (collected == theirs_.end() || message.step > training_.steps() ||
      !(values.empty() || sizes.fit(values, buffers)))
    return;
  auto checked = message;
  checked.values = screened(message.values, own.parameters.where());
  collected->second.add(message.head.from.rank, message.step, std::move(checked));
}

void median_replication::send_own(share::content what, int64_t step, weights values) {
  own_[what] = {.head = {.from = comm_.self()},
                .what = what,
                .step = step,
                .examples = training_.examples(),
                .values = std::move(values)};
  for (const auto server : live_servers()) {
    if (what == share::content::model)
      sent_steps_[server] = step;
    comm_.send(server, own_[what]);
  }
}

void median_replication::send_model_unless_sent(member server) {
  auto& own = own_[share::content::model];
  if (own.step < training_.version())
    own = {.head = {.from = comm_.self()},
           .step = training_.version(),
           .examples = training_.examples(),
           .values = training_.model()};
  if (std::exchange(sent_steps_[server], own.step) != own.step)
    comm_.send(server, own);
}

void median_replication::tick() {
  const bool is_progressing = comm_.is_progressing(role::server);
  if (votes_.decision())
    ticks_since_others_finished_ = is_progressing ? 0 : ticks_since_others_finished_ + 1;
  idle_ticks_in_stage_ = is_progressing ? 0 : idle_ticks_in_stage_ + 1;
  // A wait counts as long once it spans a whole tick.
  if (++ticks_in_stage_ > 1)
    comm_.send_to_live(role::server, catch_up_request{.step = awaited_step()});
}

int64_t median_replication::awaited_step() const {
  return training_.version() + (stage_ == stage::merging ? 0 : 1);
}

bool median_replication::has(share::content what, member server) const {
  return theirs_.at(what).round_of(server.rank) >= awaited_step();
}

std::vector<member> median_replication::awaited() const {
  auto others = live_servers();
  std::erase_if(others, [&](member other) {
    return !is_busy() || has(share::content::model, other) ||
           (stage_ == stage::agreeing && has(share::content::gradient, other));
  });
  return others;
}

// -- A round --------------------------------------------------------------------------------------

std::vector<share> median_replication::replies(share::content what, int64_t step, int count) const {
  return theirs_.at(what).first(count, step);
}

std::optional<weights> median_replication::median(const std::vector<share>& shares) const {
  std::vector<weights> candidates(shares.size());
  std::ranges::transform(shares, candidates.begin(), &share::values);
  return median_of(candidates, settings_.byzantine);
}

void median_replication::enter(stage next) {
  stage_ = next;
  ticks_in_stage_ = idle_ticks_in_stage_ = 0;
}

std::optional<update_record> median_replication::advance(attendance present) {
  if (auto result = stage_ == stage::training ? training_.gather(present) : std::nullopt) {
    if (settings_.exchanges_gradients) {
      if (const auto sparse = std::exchange(result->sparse, {}))
        result->gradient = kernels::to_dense(*sparse, training_.model().parameters.where());
      send_own(share::content::gradient, awaited_step(), {result->gradient, result->buffers});
      gathered_ = std::move(*result);
      enter(stage::agreeing);
    } else {
      step(*result);
    }
  }
  if (stage_ == stage::agreeing)
    agree();
  if (stage_ == stage::merging)
    merge();
  return is_busy() ? std::nullopt : std::exchange(update_, std::nullopt);
}

void median_replication::agree() {
  auto shares = replies(share::content::gradient, awaited_step(), quorum_ - 1);
  if (std::ssize(shares) < quorum_ - 1) {
    // Whoever has skipped this step, or has resumed after it, has no aggregate to give. This
    // server's own is safe to use, since it is the rule's.
    const auto accounted_for = comm_.members().live(role::server) - 1 - std::ssize(awaited());
    if (accounted_for >= quorum_ - 1 &&
        (accounted_for - std::ssize(shares) > settings_.byzantine || ticks_in_stage_ > 1))
      step(std::exchange(gathered_, {}));
    return;
  }
  shares.push_back(own_.at(share::content::gradient));
  auto agreed = median(shares).value_or(weights{});
  auto result = std::exchange(gathered_, {});
  result.gradient = std::move(agreed.parameters);
  result.buffers = std::move(agreed.buffers);
  step(result);
}

void median_replication::step(const aggregate& result) {
  const int64_t next = awaited_step();
  update_ = training_.apply(result);
  if (training_.divergence())
    return;
  if (!update_) // A lost round counts as a step here, since the others may not have lost it.
    skip_to(next, training_.model(), training_.examples());
  if (training_.is_complete() || next % settings_.gather_every == 0)
    begin_merging();
  else
    enter(stage::training);
}

void median_replication::skip_to(int64_t step, weights model, int64_t examples) {
  training_.adopt(std::move(model), step, examples);
  update_ = update_record{.step = step, .examples = examples};
}

void median_replication::begin_merging() {
  const int64_t version = training_.version();
  send_own(share::content::model, version, training_.model());
  theirs_.at(share::content::model).close(version - 1);
  theirs_.at(share::content::gradient).close(version);
  enter(stage::merging);
}

void median_replication::merge() {
  // The last merge makes the run's result, so it waits a while for every server.
  const bool is_last = training_.is_complete();
  if (is_last && !awaited().empty() &&
      !comm_.timing().outlasts(idle_ticks_in_stage_, comm_.timing().timeout))
    return;
  auto shares = replies(share::content::model, training_.version(),
                        is_last ? comm_.members().size(role::server) : quorum_ - 1);
  if (std::ssize(shares) < quorum_ - 1)
    return;
  shares.push_back(own_.at(share::content::model));
  if (auto agreed = median(shares))
    training_.adopt(std::move(*agreed), training_.version(), training_.examples());
  measure_drifts(shares);
  theirs_.at(share::content::model).close(training_.version());
  enter(stage::training);
}

void median_replication::measure_drifts(const std::vector<share>& shares) {
  const auto& result = training_.model().parameters;
  const double norm = kernels::norm(result);
  drifts_.resize(static_cast<size_t>(comm_.members().size(role::server)));
  for (const auto& next : shares) {
    const auto& theirs = next.values.parameters;
    if (theirs.empty() || next.step != training_.version())
      continue;
    const double square = kernels::squared_distances_to(std::array{theirs}, result).front();
    auto& largest = drifts_.at(next.head.from.rank);
    largest = std::max(largest.value_or(0), std::sqrt(square) / norm);
  }
}

// -- Falling behind, and the end ------------------------------------------------------------------

void median_replication::review() {
  catch_up();
  const auto decision = votes_.decision();
  // If the others have finished, they wait a timeout for this server to do so.
  if (decision && (decision->status != run_status::finished ||
                   comm_.timing().outlasts(ticks_since_others_finished_, comm_.timing().timeout)))
    decision_ = decision;
}

void median_replication::catch_up() {
  const auto reached = theirs_.at(share::content::model).round_reached_by(quorum_ - 1).value_or(0);
  // One step behind, it is most likely about to take that step itself.
  if (reached <= training_.version() + (ticks_in_stage_ > 1 ? 0 : 1))
    return;
  const auto shares = replies(share::content::model, reached, quorum_ - 1);
  auto agreed = median(shares);
  if (!agreed)
    return;
  std::vector<int64_t> examples(shares.size());
  std::ranges::transform(shares, examples.begin(), &share::examples);
  skip_to(reached, std::move(*agreed), lower_median(examples));
  begin_merging();
}

bool median_replication::is_ready() const {
  return comm_.has_listened() ||
         comm_.members().live(role::server) == comm_.members().size(role::server);
}

} // namespace starling
