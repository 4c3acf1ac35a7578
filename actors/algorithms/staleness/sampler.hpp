#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

namespace starling {

/// Which workers have data left in an epoch.
class epoch_book {
public:
  /// `turns` says how often each worker can be asked in an epoch: at least once.
  explicit epoch_book(std::vector<int64_t> turns);

  /// In rising order. When nobody has any, the next epoch begins.
  const std::vector<int>& eligible() const { return eligible_; }

  /// Uses up a turn of an eligible worker, and returns its number, from 1 through all epochs.
  int64_t take_turn(int worker);

private:
  void begin_epoch();

  std::vector<int64_t> turns_;
  std::vector<int64_t> taken_;
  std::vector<int> eligible_;
};

/// Who is asked in each round of federated training (McMahan et al., AISTATS 2017): workers drawn
/// evenly from those with data left. That draw depends only on the seed and the round, so there is
/// nothing to save, and all servers agree. Stand-ins make up for any who are absent, and for a
/// short round at the end of an epoch.
class sampler {
public:
  struct settings {
    int size = 1;
    uint64_t seed = 0;
    std::vector<int64_t> turns; ///< As for `epoch_book`.
  };

  explicit sampler(settings given) : settings_(std::move(given)), book_(settings_.turns) {}

  /// Asks workers until `size` of those asked in this round can answer, or none is left who can.
  /// Returns whether it asked anyone new.
  bool fill(int64_t round, const std::function<bool(int)>& can_answer);

  /// Nothing unless the worker has been asked in this round. 0 for a stand-in.
  std::optional<int64_t> turn_of(int worker, int64_t round) const;

private:
  void draw_next_round();

  settings settings_;
  epoch_book book_;
  int64_t round_ = 0;
  std::map<int, int64_t> asked_;
};

} // namespace starling
