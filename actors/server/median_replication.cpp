#include <utility>

#include <starling/actors/server/median_replication.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling {

median_replication::median_replication(server_core& core, const config::replication_table& settings)
    : replication(core),
      settings_(settings),
      quorum_(core.servers.size() - settings.byzantine),
      theirs_{{share::content::model, {}}, {share::content::gradient, {}}},
      votes_(settings.byzantine) {}

// -- Messages -------------------------------------------------------------------------------------

void median_replication::meet(int server) {
  for (auto& [what, collected] : theirs_)
    collected.forget(server);
  votes_.forget(server);
}

void median_replication::hear(const packet& message) {
  if (const auto* theirs = std::get_if<share>(&message))
    take(*theirs);
  else if (const auto* answer = std::get_if<verdict>(&message))
    take(*answer);
  else if (const auto* vote = std::get_if<stop>(&message))
    votes_.add(*vote);
}

void median_replication::take(const share& message) {
  const auto& own = core_.training.model();
  const auto collected = theirs_.find(message.what);
  const auto& [values, buffers] = message.values;
  const auto sizes =
      message.what == share::content::model ? flat_sizes::of(own) : core_.training.gradient_sizes();
  if (collected == theirs_.end() || message.step > core_.training.steps() ||
      !(values.empty() || sizes.fit(values, buffers)))
    return;
  auto checked = message;
  checked.values = screened(message.values, own.parameters.where());
  collected->second.add(message.head.from.rank, message.step, std::move(checked));
}

void median_replication::send_own(share::content what, int64_t step, weights values) {
  own_[what] = {.head = {.from = core_.out.self()},
                .what = what,
                .step = step,
                .examples = core_.training.examples(),
                .values = std::move(values)};
  core_.tell_live(core_.servers, own_[what]);
}

// As between a worker and its server, nothing large is resent on a timer. A question is answered
// with the steps of the last aggregate and model, which travel ahead of it, and only then are they
// asked for.
void median_replication::answer(const pull& question) {
  const auto& training = core_.training;
  const auto asker = question.head.from;
  auto& model = own_[share::content::model];
  if (model.step < training.version())
    model = {.head = {.from = core_.out.self()},
             .step = training.version(),
             .examples = training.examples(),
             .values = training.model()};
  if (!question.lacks_model) {
    core_.out.send(asker,
                   verdict{.seq = own_[share::content::gradient].step, .model_seq = model.step});
    return;
  }
  for (const auto what : {share::content::gradient, share::content::model})
    if (own_[what].step >= std::max<int64_t>(1, question.seq))
      core_.out.send(asker, own_[what]);
}

void median_replication::take(const verdict& answer) {
  const auto other = answer.head.from;
  if ((answer.model_seq >= awaited_step() && !has(share::content::model, other)) ||
      (answer.seq >= awaited_step() && stage_ == stage::agreeing &&
       !has(share::content::gradient, other)))
    core_.out.send(other, pull{.seq = awaited_step(), .lacks_model = true});
}

void median_replication::tick() {
  if (votes_.decision())
    ++ticks_since_others_finished_;
  // A wait counts as long once it spans a whole tick.
  if (++ticks_in_stage_ > 1)
    core_.tell_live(core_.servers, pull{});
}

int64_t median_replication::awaited_step() const {
  return core_.training.version() + (stage_ == stage::merging ? 0 : 1);
}

bool median_replication::has(share::content what, member server) const {
  return theirs_.at(what).round_of(server.rank) >= awaited_step();
}

std::vector<member> median_replication::awaited() const {
  auto others = core_.servers.live_others();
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
  ticks_in_stage_ = 0;
}

std::optional<update_record> median_replication::advance(attendance present) {
  auto& training = core_.training;
  if (auto result = stage_ == stage::training ? training.gather(present) : std::nullopt) {
    if (settings_.exchanges_gradients) {
      if (const auto sparse = std::exchange(result->sparse, {}))
        result->gradient = kernels::to_dense(*sparse, training.model().parameters.where());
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
    const auto accounted_for = core_.servers.live() - 1 - std::ssize(awaited());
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
  auto& training = core_.training;
  const int64_t next = awaited_step();
  update_ = training.apply(result);
  if (training.divergence())
    return;
  if (!update_) // A lost round counts as a step here, since the others may not have lost it.
    skip_to(next, training.model(), training.examples());
  if (training.is_complete() || next % settings_.gather_every == 0)
    begin_merging();
  else
    enter(stage::training);
}

void median_replication::skip_to(int64_t step, weights model, int64_t examples) {
  core_.training.adopt(std::move(model), step, examples);
  update_ = update_record{.step = step, .examples = examples};
}

void median_replication::begin_merging() {
  const int64_t version = core_.training.version();
  send_own(share::content::model, version, core_.training.model());
  theirs_.at(share::content::model).close(version - 1);
  theirs_.at(share::content::gradient).close(version);
  enter(stage::merging);
}

void median_replication::merge() {
  auto& training = core_.training;
  // The last merge makes the run's result, so it waits a while for every server.
  const bool is_last = training.is_complete();
  if (is_last && !awaited().empty() &&
      !core_.timing.outlasts(ticks_in_stage_, core_.timing.timeout))
    return;
  auto shares = replies(share::content::model, training.version(),
                        is_last ? core_.servers.size() : quorum_ - 1);
  if (std::ssize(shares) < quorum_ - 1)
    return;
  shares.push_back(own_.at(share::content::model));
  if (auto agreed = median(shares))
    training.adopt(std::move(*agreed), training.version(), training.examples());
  measure_drifts(shares);
  theirs_.at(share::content::model).close(training.version());
  enter(stage::training);
}

void median_replication::measure_drifts(const std::vector<share>& shares) {
  const auto& result = core_.training.model().parameters;
  const double norm = kernels::norm(result);
  drifts_.resize(static_cast<size_t>(core_.servers.size()));
  for (const auto& next : shares) {
    const auto& theirs = next.values.parameters;
    if (theirs.empty() || next.step != core_.training.version())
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
                   core_.timing.outlasts(ticks_since_others_finished_, core_.timing.timeout)))
    outcome_ = decision;
}

void median_replication::catch_up() {
  const auto reached = theirs_.at(share::content::model).round_reached_by(quorum_ - 1).value_or(0);
  // One step behind, it is most likely about to take that step itself.
  if (reached <= core_.training.version() + (ticks_in_stage_ > 1 ? 0 : 1))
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
  return has_enough_servers() &&
         (core_.has_listened() || core_.servers.live() == core_.servers.size());
}

} // namespace starling
