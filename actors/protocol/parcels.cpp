#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/protocol/parcels.hpp>

namespace starling {

// If either has restarted, their numbers differ, and one small answer brings them in line.
void state_source::answer(outlet& out, const state_request& question, state_reply content) {
  auto& serial = serials_[question.head.from];
  if (question.seen == serial)
    ++serial;
  else
    content.values = {};
  content.is_final = question.is_final;
  content.serial = serial;
  out.send(question.head.from, std::move(content));
}

void state_fetcher::ask(outlet& out, member holder) {
  if (const auto& [seen, has_come] = loans_[holder]; !has_come)
    out.send(holder, state_request{.is_final = is_final_, .seen = seen});
}

std::optional<weights> state_fetcher::take(const state_reply& answer) {
  const auto asked = loans_.find(answer.head.from);
  if (answer.is_final != is_final_ || asked == loans_.end() || asked->second.has_come)
    return std::nullopt;
  const auto& [parameters, buffers] = answer.values;
  asked->second = {.seen = answer.serial, .has_come = !parameters.empty()};
  if (parameters.empty())
    return std::nullopt;
  ++answers_;
  return sizes_.fit(parameters, buffers) ? screened(answer.values, {}) : weights{};
}

} // namespace starling
