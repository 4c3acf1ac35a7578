#include <cmath>
#include <numeric>
#include <utility>

#include <starling/actors/algorithms/codecs/aggregate_codec.hpp>
#include <starling/actors/worker/contributor.hpp>

namespace starling {

contributor::contributor(const worker_setup& setup, trainer& computer)
    : setup_(setup),
      computer_(computer),
      filter_(setup.filter, setup.compressed, setup.sizes.parameters),
      trained_size_(setup.sizes.parameters),
      assignment_id_(setup.own.incarnation),
      first_id_(assignment_id_) {}

void contributor::begin(job work, uint64_t bytes_sent) {
  const bool has_state = work.brief && work.brief->state;
  if (work.momentum || has_state)
    first_id_ = assignment_id_ + 1;
  if (setup_.site == update_site::replicas && has_state)
    ledger_ = {};
  else if (setup_.site == update_site::replicas)
    work.values.parameters = aggregate_in(work.values.parameters);
  catch_up(work);
  seq_ = work.known.next_seq;
  version_ = work.version;
  turn_ = work.turn > 0 ? work.turn : seq_;
  if (work.wants_score && setup_.loop)
    computer_.assign({.values = work.values, .step = version_, .what = assignment::purpose::score});
  if (filter_.needs_parameters() || (setup_.compressed.decays_at_worker && setup_.parts.groups > 0))
    parameters_ = work.values.parameters;
  if (setup_.filter.local_steps > 1 && !(setup_.loop && setup_.loop->takes_steps))
    steps_.emplace(setup_.filter, setup_.parts, version_, setup_.steps, work.values,
                   ledger_.settled().optimizer);
  buckets_ = {};
  share_.reset();
  if (work.share)
    share_ = {.left = *work.share, .values = setup_.loop ? weights{} : work.values};
  if (share_ && work.brief)
    share_->brief = {.is_main = work.brief->is_main, .is_interim = true};
  place_ = work.brief ? work.brief->place : tensor();
  assign(std::move(work.values), bytes_sent, std::move(work.brief));
}

tensor contributor::aggregate_in(const tensor& payload) const {
  if (payload.empty())
    return {};
  const auto values = decode_aggregate(payload, filter_.codecs(), trained_size_);
  if (values.result != outcome::accepted)
    throw std::runtime_error(
        "the others train other parameters than this worker; unfreeze them, or add their group, on "
        "all workers in the same step");
  return values.sparse ? values.to_dense({}) : values.dense;
}

void contributor::reshape(const std::vector<int64_t>& added_sizes) {
  added_sizes_ = added_sizes;
  trained_size_ =
      setup_.sizes.parameters +
      static_cast<size_t>(std::accumulate(added_sizes.begin(), added_sizes.end(), int64_t{0}));
  filter_ = {setup_.filter, setup_.compressed.with(added_sizes), trained_size_};
  ledger_ = {};
}

void contributor::catch_up(const job& work) {
  const auto& known = work.known;
  if (setup_.recall && (seq_ == 0 || (known.next_seq <= seq_ && !ledger_.matches(known.kept_seq))))
    recall(work);
  ledger_.settle(known, filter_);
  auto state = ledger_.settled().filter;
  if (work.momentum && !setup_.recall)
    state = {.momentum = *work.momentum};
  if (!work.mask.empty() && !state.momentum.empty())
    kernels::clear(state.momentum = kernels::scaled(1, state.momentum), work.mask);
  if (const auto& limit = setup_.compressed.keys.max_error_age;
      limit && work.version - ledger_.settled().version - 1 > *limit)
    state = {};
  ledger_.replace_carry(std::move(state));
}

// Any other checkpoint would be wrong: an older residual has been sent since. But a worker that has
// outlived its server does better with the state that it has than with none.
void contributor::recall(const job& work) {
  if (work.known.next_seq == 1)
    ledger_ = {};
  else if (const auto saved = setup_.recall(work.known.kept_seq))
    ledger_ = ledger::load(*saved, work.values.parameters);
  else if (seq_ == 0 && work.known.kept_seq > 0)
    setup_.host->happened({.kind = event_kind::afresh,
                           .subject = setup_.own.self,
                           .text = "has no checkpoint for where the run is, so its residual, "
                                   "momentum and local optimizer start from zero",
                           .is_trouble = true});
}

void contributor::assign(weights values, uint64_t bytes_sent, std::optional<loop_brief> brief) {
  const int64_t batch =
      share_ ? share_->left.global_batch * setup_.batches_in_step + share_->left.slot
             : (turn_ - 1) * setup_.filter.local_steps + (steps_ ? steps_->taken() : 0);
  is_busy_ = true;
  computer_.assign({.batch = batch,
                    .values = std::move(values),
                    .id = ++assignment_id_,
                    .step = version_,
                    .checkpoints = checkpoints_,
                    .bytes_sent = bytes_sent,
                    .round = seq_,
                    .brief = std::move(brief),
                    .share = share_ ? std::optional(share_->left) : std::nullopt});
}

/// Returns whether the share is complete, and `result` now stands for all of it.
bool contributor::accumulate(contribution& result, uint64_t bytes_sent) {
  auto& sum = share_.value();
  sum.add(result);
  if (result.loop ? result.loop->is_partial : sum.left.slot < setup_.batches_in_step) {
    assign(sum.values, bytes_sent, sum.brief);
    return false;
  }
  sum.complete(result);
  share_.reset();
  return true;
}

std::optional<tensor> contributor::take_early(const early_bucket& bucket, extent part) {
  if (bucket.id != assignment_id_ || bucket.gradient.size() != trained_size_ || share_ ||
      setup_.filter.clip)
    return std::nullopt;
  return buckets_.add(setup_.filter, setup_.compressed, ledger_.settled().filter, bucket, part);
}

std::optional<push> contributor::take(contribution result, uint64_t bytes_sent) {
  if (result.id != assignment_id_)
    return std::nullopt; // The server has restarted since, or this worker has.
  is_busy_ = false;
  if (share_ && !accumulate(result, bytes_sent))
    return std::nullopt;
  auto report = std::move(result.loop);
  if (report && report->added_sizes != added_sizes_)
    reshape(report->added_sizes);
  if (report && report->is_idle)
    return push{.loop = std::move(report)};
  worker_state after{.kept_seq = seq_, .version = version_};
  if (steps_) {
    auto change = steps_->take(result);
    if (!change) {
      assign(steps_->current(), bytes_sent);
      return std::nullopt;
    }
    result = std::move(*change);
    after.optimizer = steps_->optimizer_state();
    steps_.reset();
  }
  auto early = std::exchange(buckets_, {}).result_for(result);
  // The server will reject it, so nothing of it may stay behind.
  if (std::isinf(result.loss) || !kernels::all_finite(result.buffers.reals)) {
    result.gradient = kernels::scaled(NAN, result.gradient);
    early.reset();
  }
  std::vector<kernels::segment> decay;
  if (!parameters_.empty() && !setup_.parts.tensors.empty())
    decay = result.how.segments(setup_.parts, parameters_.size(), setup_.compressed.worker_decay);
  auto [payload, carried] =
      early ? std::move(*early)
            : filter_.apply(ledger_.settled().filter, {.gradient = std::move(result.gradient),
                                                       .parameters = std::exchange(parameters_, {}),
                                                       .examples = result.examples,
                                                       .decay = decay});
  after.filter = std::move(carried);
  ledger_.record(std::move(after), payload);
  is_saved_ = false;
  return push{.gradient = std::move(payload),
              .buffers = std::move(result.buffers),
              .examples = result.examples,
              .loss = result.loss,
              .settings = result.how.encode(),
              .loop = std::move(report)};
}

void contributor::checkpoint() {
  ++checkpoints_;
  if (setup_.recall && !std::exchange(is_saved_, true))
    setup_.host->checkpointed(setup_.own.self, ledger_.save());
}

} // namespace starling
