#pragma once

#include <algorithm>
#include <cstdint>

namespace starling::gossip {

/// Whether to wait for one neighbour, either for its transfers or for room for ours. After a lapse
/// it is not waited for until it shows signs of keeping up, and for ever more steps each time in a
/// row, so that one who never keeps up can cost only a few timeouts in each of its lives.
class patience {
public:
  /// For one who may be at quite another step, through no fault of its own.
  static patience withheld() {
    patience none;
    none.has_run_out_ = true;
    return none;
  }

  bool has_run_out() const { return has_run_out_; }
  int lapses() const { return lapses_; }
  /// Whether the neighbour has been late so often that it is more than a hiccup.
  bool is_worn_out() const { return doubts_ >= 8; }

  /// A wait has expired in this step.
  void lapse(int64_t step) {
    if (!has_run_out_)
      renewable_from_ = step + (int64_t{1} << std::min(2 * lapses_++, 40));
    has_run_out_ = true;
    doubt();
  }

  void renew(int64_t step) { has_run_out_ &= step < renewable_from_; }

  /// In a long run everyone lapses now and then. If that added up, a peer would in the end wait for
  /// nobody and race ahead. So all is forgiven after `enough` of these with no doubt between.
  void praise(int64_t enough) {
    if (++praises_ == enough)
      *this = {};
  }

  void doubt() {
    praises_ = 0;
    ++doubts_;
  }

private:
  bool has_run_out_ = false;
  int lapses_ = 0;
  int64_t renewable_from_ = 0;
  int64_t praises_ = 0;
  int64_t doubts_ = 0;
};

} // namespace starling::gossip
