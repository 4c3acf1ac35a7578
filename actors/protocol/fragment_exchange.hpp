// A round's gradients, summed in fragments: a reduce-scatter and an all-gather.
//
// The primary's `exchange_plan` gives a member up to three parts. A sender cuts its gradient up
// among the owners. An owner takes the mean of each of its fragments, by rank as a server would,
// and sends that to the receivers. A receiver puts the means together, and reports that it has.
// Under a robust rule, a `slice_judge` gives the owner what it sends in place of the means.
//
// The aggregate counts only once the primary names its attempt in the next job. Until then the
// primary may give out another plan, and all begin again from the gradients that the senders keep.

#pragma once

#include <map>
#include <optional>
#include <set>

#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/algorithms/training_settings.hpp>
#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/protocol/slice_judge.hpp>

namespace starling {

/// One member's parts in the exchange.
class fragment_exchange {
public:
  /// The references must outlive it.
  fragment_exchange(const training_settings& run, size_t parameters, communicator& comm,
                    const duration& now);

  fragment_layout layout_of(size_t size) const {
    return {size, block_size_, run_.exchange.bucket_values_min};
  }

  // -- A sender's gradient ------------------------------------------------------------------------

  /// Drops the last gradient. The next is for this round, or for none if that is 0.
  void begin(int64_t round);

  /// Takes the payload of one bucket, ahead of the rest.
  void add_early(size_t size, size_t bucket, const tensor& payload, int64_t examples);

  /// Takes the whole payload of `size` values, or 0 if there is no gradient. Returns whether it is
  /// finite.
  bool finish(size_t size, const tensor& payload, int64_t examples, bool is_as_announced);

  // -- The others ---------------------------------------------------------------------------------

  /// Takes any message. A plan counts only if it is the primary's.
  void hear(const packet& message);
  void follow(const exchange_plan& next);
  void follow(const slice_order& order);
  void note(const view_change& change);
  void tick();

  /// The aggregate of that attempt, if this member has all of it. It is given out once. After
  /// `begin`, it can have the memory of the last gradient.
  std::optional<tensor> take_aggregate(int64_t attempt);

  /// Those of the primary itself, which do not travel.
  std::vector<packet> take_own_reports() { return std::exchange(own_reports_, {}); }

private:
  struct gradient {
    int64_t round = 0;
    size_t size = 0;
    int64_t examples = 0;
    std::map<size_t, tensor> buckets; ///< Their payloads.
    bool is_finite = true;
    bool is_absent = false;
    bool is_void = false; ///< A bucket has come twice.
  };

  /// An aggregate, of which some means have yet to be copied into place.
  struct mosaic {
    size_t size = 0;
    tensor whole;
    std::map<size_t, tensor> loose; ///< By the place of their first value.

    tensor& assemble();
  };

  /// What has been done for the present plan.
  struct progress_made {
    std::set<size_t> sent;            ///< Buckets.
    bool is_spoilt = false;           ///< No more are sent.
    std::map<size_t, tensor> means;   ///< Of this owner's fragments, by bucket.
    std::optional<slice_judge> judge; ///< For an owner under a robust rule.
    mosaic aggregate;
    std::set<std::pair<size_t, member>> received; ///< Buckets and owners.
    bool is_sound = true;
    int64_t cut_off_ticks = 0;
  };

  /// The last attempt that was complete here.
  struct staged {
    int64_t attempt = 0;
    int64_t round = 0;
    mosaic aggregate;
  };

  /// When a sender's parts of one attempt began and ceased to arrive.
  struct arrivals {
    int64_t attempt = 0;
    duration first{};
    duration last{};
  };

  using residuals = std::map<extent, tensor>;
  using fragments = std::map<member, fragment>; ///< By who has sent them.

  bool is_among(const std::vector<member>& members) const;
  std::vector<member> counterparts() const;
  fragment_layout planned() const { return layout_of(static_cast<size_t>(plan_.size)); }
  extent fragment_of(size_t bucket, member owner) const;
  void send_buckets();
  void send_part(size_t bucket, member owner);
  void send(member to, fragment next);
  void take(member from, fragment next);
  void average(size_t bucket);
  void judge_slice_of(member sender);
  void publish(size_t bucket, const tensor& mean);
  tensor encode_mean(const tensor& mean, extent place);
  void send_means(member to);
  void gather(size_t bucket);
  void report(exchange_report::state what, std::vector<member> unreachable = {});
  void tell_primary(packet message);
  void abandon_fragments();
  void forget_former_workers();

  const training_settings& run_;
  size_t fragment_bytes_max_;
  communicator& comm_;
  const duration& now_;
  size_t block_size_;
  fragment_codec upload_;
  fragment_codec download_;
  gradient own_;
  exchange_plan plan_;
  progress_made done_;
  /// By bucket. They may come before their plan.
  std::array<fragments, fragment_layout::buckets_max> parts_;
  std::array<fragments, fragment_layout::buckets_max> means_;
  staged staged_;
  std::map<member, arrivals> arrivals_;
  /// What a lossy download has left out, as of the last step, and if this attempt becomes one.
  residuals residuals_;
  residuals next_residuals_;
  std::set<member> addressees_;             ///< Of fragments that may still be under way.
  std::map<member, int64_t> last_dealings_; ///< With each worker, by this member's age.
  std::vector<packet> own_reports_;
};

} // namespace starling
