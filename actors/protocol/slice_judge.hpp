#pragma once

#include <map>
#include <utility>

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>
#include <starling/actors/protocol/exchange_messages.hpp>

namespace starling {

/// An owner's work in one attempt under a robust rule. A sender's *slice* is all its fragments for
/// this owner. actors/server/robust_coordinator.cpp is the other side.
class slice_judge {
public:
  slice_judge(robust_aggregation rule, int64_t attempt)
      : rule_(std::move(rule)), report_{.attempt = attempt} {}

  bool has_slice_of(member sender) const { return slices_.contains(sender); }

  /// It is empty if it is malformed or not finite.
  void take(member sender, tensor slice) {
    (slice.empty() ? report_.spoilt : report_.finite).push_back(sender);
    slices_.emplace(sender, std::move(slice));
    has_news_ = true;
  }

  /// Returns this owner's slice of the aggregate, once, if the order has all that the rule needs.
  tensor follow(const slice_order& order) {
    if (order.attempt != report_.attempt || std::ssize(order.known) <= report_.known)
      return {};
    std::vector<admitted_row> rows;
    rows.reserve(order.rows.size());
    for (const auto sender : order.rows)
      rows.push_back({.worker = sender.rank, .gradient = slices_.at(sender)});
    auto [result, squares] = rule_.combine_slices(rows, order.faulty, order.round, order.known);
    report_.known = std::ssize(order.known);
    report_.is_done = !result.empty();
    report_.squares = std::move(squares);
    has_news_ = true;
    return result;
  }

  std::optional<slice_report> take_news() {
    return std::exchange(has_news_, false) ? std::optional(report_) : std::nullopt;
  }

private:
  robust_aggregation rule_;
  std::map<member, tensor> slices_;
  slice_report report_;
  bool has_news_ = false;
};

} // namespace starling
