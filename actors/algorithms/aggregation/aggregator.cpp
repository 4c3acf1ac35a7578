#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include <starling/actors/algorithms/aggregation/aggregator.hpp>
#include <starling/actors/algorithms/aggregation/coordinate_rules.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

constexpr const char* center_name = "aggregator.center";

/// The rows that passed the screen.
struct survivors {
  std::vector<tensor> rows;
  std::vector<double> weights;
  int faulty = 0; ///< Negative if more than f rows failed.
  std::optional<int> trusted_row;
};

survivors survivors_of(const aggregator::input& given) {
  survivors left{.faulty = given.faulty};
  for (int row = 0; row < std::ssize(given.rows); ++row) {
    if (given.rows[row].empty()) {
      --left.faulty;
      continue;
    }
    if (row == given.trusted_row)
      left.trusted_row = static_cast<int>(left.rows.size());
    left.rows.push_back(given.rows[row]);
    if (!given.weights.empty())
      left.weights.push_back(given.weights[row]);
  }
  return left;
}

} // namespace

aggregator::aggregator() : rule_{"mean", std::make_shared<robust::mean_rule>()} {}

aggregator aggregator::read_over(const defaults& usual, const config::section& keys) {
  aggregator result;
  result.rule_ = robust::read_rule(keys, usual.rule);
  result.pre_ = robust::read_pre_aggregators(keys, usual.pre);
  for (const auto& step : result.pre_)
    if (result.pivot() && !step->keeps_senders())
      keys.refuse("pre", fmt::format("{0} loses the row that {1} trusts; remove {0}, or use "
                                     "another rule",
                                     step.name, result.rule_.name));
  return result;
}

std::string aggregator::name() const {
  std::string text;
  for (const auto& step : pre_)
    text += step.name + " + ";
  return text + rule_.name;
}

bool aggregator::is_plain_mean() const {
  return pre_.empty() && !is_robust();
}

int aggregator::rows_needed(int faulty) const {
  return std::max(survivors_needed(faulty), pivot().value_or(0) + 1);
}

int aggregator::survivors_needed(int faulty) const {
  int needed = rule_->rows_needed(faulty);
  for (const auto& step : std::views::reverse(pre_))
    needed = step->rows_needed(needed, faulty);
  return needed;
}

std::optional<std::string> aggregator::objection(int rows, int faulty) const {
  auto subject = fmt::format("{} with f = {}", name(), faulty);
  if (const auto trusted = pivot())
    subject += fmt::format(" and pivot = {}", *trusted);
  if (const int needed = rows_needed(faulty); rows < needed)
    return fmt::format("{} needs n = {} or more, but n = {}", subject, needed, rows);
  if (rows > kernels::rows_max && !is_plain_mean())
    return fmt::format("{} needs n = {} or fewer, but n = {}", subject, kernels::rows_max, rows);
  int rows_of_rule = rows;
  for (const auto& step : pre_)
    rows_of_rule = step->rows_made_from(rows_of_rule);
  if (const auto reason = rule_->objection(rows_of_rule, faulty))
    return fmt::format("{} and n = {} {}", subject, rows, *reason);
  return std::nullopt;
}

std::optional<tensor> aggregator::operator()(const input& given) {
  random_draws draws({given.seed, "aggregation"});
  return (*this)(given, draws);
}

std::optional<tensor> aggregator::operator()(const input& given, random_draws& draws) {
  invariant(given.weights.empty() || given.weights.size() == given.rows.size(),
            "each row has a weight, or none has");
  const auto left = survivors_of(given);
  if (left.faulty < 0 || left.rows.empty() || (pivot() && !left.trusted_row))
    return std::nullopt;
  invariant(std::ssize(left.rows) >= survivors_needed(left.faulty), "the rule has enough rows");
  const robust::context round{.faulty = left.faulty,
                              .trusted_row = left.trusted_row.value_or(0),
                              .previous = previous_,
                              .draws = &draws};
  kernels::row_set rows(left.rows, given.reducer);
  if (!left.weights.empty())
    rows = rows.scaled(left.weights);
  for (const auto& step : pre_)
    rows = step->apply(rows, round);
  auto result = rule_->apply(rows, round);
  if (rule_->remembers())
    previous_ = result;
  return result;
}

void aggregator::save(saved_state& out) const {
  out.share(center_name, previous_);
}

void aggregator::restore(const saved_state& in, const tensor& like) {
  if (rule_->remembers())
    previous_ = in.like(center_name, like);
}

tensor screened(tensor row) {
  return kernels::all_finite(row) ? std::move(row) : tensor();
}

} // namespace starling
