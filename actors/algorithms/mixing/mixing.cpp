#include <cmath>
#include <map>
#include <set>
#include <utility>

#include <starling/actors/algorithms/mixing/mixing.hpp>
#include <starling/actors/algorithms/mixing/model_age.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling::gossip {
namespace {

using kernels::term;

/// own + Σ factor·(values − base), in one pass. Whatever is missing leaves its weight at home.
void move_towards(peer_model& own, std::vector<term> others, const tensor& base) {
  if (others.empty())
    return;
  own.counters.exchanges += std::ssize(others);
  std::vector<tensor> rows{own.values.parameters, base};
  std::vector<double> factors{1, 0};
  for (auto& next : others) {
    rows.push_back(std::move(next.values));
    factors.push_back(next.factor);
    factors[base.data() == rows[0].data() ? 0 : 1] -= next.factor;
  }
  own.values.parameters = kernels::blend_of(rows, factors);
}

/// D-PSGD (Lian et al., NeurIPS 2017): the weighted mean of the neighbours' models.
class averaging : public mixing_rule {
public:
  std::vector<model_share> push(peer_model& own, std::span<const edge> to) override {
    return {to.size(), model_share{.values = own.values.parameters}};
  }

  void take(peer_model& own, int from, const model_share& arrival, bool is_late) override {
    if (!is_late)
      models_[from] = own.screen(arrival.values);
  }

  void mix(peer_model& own, std::span<const edge> from) override {
    std::vector<term> others;
    for (const auto& [peer, weight] : from)
      if (const auto& theirs = models_[peer]; !theirs.empty())
        others.push_back({static_cast<float>(weight), theirs});
    models_.clear();
    if (!others.empty())
      temper(others, own);
    move_towards(own, std::move(others), own.values.parameters);
  }

private:
  virtual void temper(std::vector<term>& /*others*/, const peer_model& /*own*/) {}

  std::map<int, tensor> models_;
};

/// ClippedGossip (He, Karimireddy and Jaggi, arXiv:2202.01545): no neighbour counts as further away
/// than the radius. The authors adapt it to the second-largest distance, but a liar then pulls as
/// hard as the honest peers disagree. So once the peer has taken a step, the adaptive radius is at
/// most a share of its steps' length, and the furthest neighbour fades as it moves beyond the rest.
class clipping : public averaging {
public:
  explicit clipping(std::optional<double> radius) : radius_(radius) {}

  void note_step(peer_model& own, const tensor& before) override {
    if (radius_)
      return;
    const double length =
        std::sqrt(kernels::squared_distances_to(std::array{before}, own.values.parameters).front());
    const auto count = own.step_length > 0 ? std::min(own.counters.steps, steps_averaged) : 1;
    own.step_length += (length - own.step_length) / static_cast<double>(count);
  }

private:
  /// Less slows the mixing of skewed data, and more helps a liar that stays among the honest.
  static constexpr double share_of_step = 0.5;
  /// Many, since a peer that fits its own data takes short steps just when it most needs to mix.
  static constexpr int64_t steps_averaged = 1000;

  void temper(std::vector<term>& others, const peer_model& own) override {
    std::vector<tensor> models(others.size());
    std::ranges::transform(others, models.begin(), &term::values);
    const auto squares = kernels::squared_distances_to(models, own.values.parameters);
    auto falling = squares;
    std::ranges::sort(falling, std::greater{});
    if (falling.size() > 1) // A lone model, which may be the liar's, must not set its own bound.
      second_largest_ = std::sqrt(falling[1]);
    const bool follows_steps = !radius_ && own.step_length > 0;
    const double radius = follows_steps ? std::min(second_largest_, share_of_step * own.step_length)
                                        : radius_.value_or(second_largest_);
    for (size_t index = 0; index < others.size(); ++index) {
      const double distance = std::sqrt(squares[index]);
      if (distance <= radius)
        continue;
      const double fading = follows_steps ? std::min(1.0, second_largest_ / distance) : 1;
      others[index].factor *= static_cast<float>(fading * radius / distance);
    }
  }

  std::optional<double> radius_;
  double second_largest_ = std::numeric_limits<double>::infinity();
};

/// Stochastic Gradient Push (Assran et al., ICML 2019). A share is the model and a part of its
/// weight, and adding one is a mean by weight.
class push_sum : public mixing_rule {
public:
  explicit push_sum(double min_weight) : min_weight_(min_weight) {}

  std::vector<model_share> push(peer_model& own, std::span<const edge> to) override {
    heal(own);
    std::vector<model_share> shares(to.size(), {.weight = 0});
    // A step moves the model by lr/w, so a peer that only gave would soon explode.
    const double weight = own.weight;
    for (size_t index = 0; weight >= min_weight_ && index < to.size(); ++index) {
      shares[index] = {.weight = weight * to[index].weight, .values = own.values.parameters};
      own.weight -= shares[index].weight;
    }
    return shares;
  }

  void take(peer_model& own, int from, const model_share& arrival, bool is_late) override {
    // At its full weight, a share that is k steps old would undo a part of k steps.
    const double staleness = is_late ? std::max(1.0, own.age - age_in(arrival.age)) : 1;
    const double weight = arrival.weight / staleness;
    if (!std::isfinite(weight) || weight <= 0)
      own.count_rejection(outcome::malformed);
    else if (auto theirs = own.screen(arrival.values); !theirs.empty())
      shares_.insert({from, {weight, std::move(theirs)}});
  }

  void mix(peer_model& own, std::span<const edge> /*from*/) override {
    for (const auto& [from, share] : shares_)
      own.weight += share.first;
    std::vector<term> others;
    for (auto& [from, share] : std::exchange(shares_, {}))
      others.push_back({static_cast<float>(share.first / own.weight), std::move(share.second)});
    move_towards(own, std::move(others), own.values.parameters);
    // Or a laggard would hoard the weight, and the peers that it starves would step far too far.
    if (std::exchange(is_upset_, false))
      own.weight = 1;
  }

  void note_upheaval() override {
    is_upset_ = true;
    healing_steps_left_ = healing_steps;
  }

private:
  static constexpr double healing_rate = 1.0 / 32;
  /// It must end: on a graph whose weights are uneven, healing favours some peers' data.
  static constexpr int healing_steps = 256;

  /// Training moves at lr over the mean weight, which every upheaval changes. Nobody knows
  /// that mean, but it goes back to 1 if the weights that mix with the rest do.
  void heal(peer_model& own) {
    if (healing_steps_left_ == 0)
      return;
    --healing_steps_left_;
    own.weight += healing_rate * (1 - own.weight);
  }

  double min_weight_;
  bool is_upset_ = false;
  int healing_steps_left_ = 0;
  std::multimap<int, std::pair<double, tensor>> shares_; ///< By rank, which fixes the sum's order.
};

/// CHOCO-SGD (Koloskova, Stich and Jaggi, ICML 2019). Peers mix public copies of their models, and
/// send only compressed changes to those. A neighbour that has missed one gets the whole copy.
class choco : public mixing_rule {
public:
  choco(shared_codec coder, double step) : codec_(std::move(coder)), step_(step) {}

  std::vector<model_share> push(peer_model& own, std::span<const edge> to) override {
    const auto& parameters = own.values.parameters;
    if (public_.empty())
      public_ = parameters;
    const auto change = codec_->encode(
        kernels::weighted_sum(std::array<term, 2>{{{1, parameters}, {-1, public_}}}));
    if (const auto sent = codec_->decode(change, own.where()); sent.result == outcome::accepted) {
      public_ = sent.added_to(public_);
    } else { // It is too large for the codec.
      public_ = parameters;
      up_to_date_.clear();
    }
    const auto were_up_to_date = std::exchange(up_to_date_, {});
    std::vector<model_share> shares;
    for (const auto& [peer, weight] : to) {
      up_to_date_.insert(peer);
      shares.push_back(were_up_to_date.contains(peer)
                           ? model_share{.values = change}
                           : model_share{.values = public_, .is_public_copy = true});
    }
    return shares;
  }

  void take(peer_model& own, int from, const model_share& arrival, bool /*is_late*/) override {
    auto& copy = copies_[from];
    if (arrival.is_public_copy) {
      copy = own.screen(arrival.values);
      return;
    }
    const auto change = codec_->decode(arrival.values, own.where());
    own.count_rejection(change.result);
    copy = copy.empty() || change.result != outcome::accepted ? tensor() : change.added_to(copy);
  }

  void mix(peer_model& own, std::span<const edge> from) override {
    std::vector<term> others;
    for (const auto& [peer, weight] : from)
      if (const auto& copy = copies_[peer]; !copy.empty())
        others.push_back({static_cast<float>(step_ * weight), copy});
    move_towards(own, std::move(others), public_);
  }

  void note_loss(int rank) override { up_to_date_.erase(rank); }

  void note_copy(const peer_model& own) override {
    public_ = own.values.parameters;
    up_to_date_.clear();
  }

private:
  shared_codec codec_;
  double step_;
  tensor public_;
  std::set<int> up_to_date_;
  std::map<int, tensor> copies_;
};

/// The less of a change gets through, the more the copies lag, and the more gently peers must
/// follow them. The curve goes through two steps that train: 0.4 at 10%, and 0.06 at 1%.
double usual_consensus_step(const compression& codecs, config::codec_kind kind) {
  const double kept = static_cast<double>(codecs.k) / static_cast<double>(codecs.gradient_size);
  if (kind == config::codec_kind::local_topk)
    return std::min(0.4, 0.06 * std::pow(kept / 0.01, 0.824));
  return kind == config::codec_kind::sign ? 0.4 : 1;
}

} // namespace

std::unique_ptr<mixing_rule> make_mixing_rule(const settings& given, const compression& codecs,
                                              config::codec_kind kind) {
  switch (given.algorithm) {
    case config::gossip_kind::sgp:
      return std::make_unique<push_sum>(given.min_weight);
    case config::gossip_kind::clipped_gossip:
      return std::make_unique<clipping>(given.clip_radius);
    case config::gossip_kind::choco:
      return std::make_unique<choco>(
          codecs.upload, given.consensus_step.value_or(usual_consensus_step(codecs, kind)));
    default:
      return std::make_unique<averaging>();
  }
}

} // namespace starling::gossip
