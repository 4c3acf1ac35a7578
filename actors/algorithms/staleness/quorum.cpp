#include <fmt/format.h>

#include <starling/actors/algorithms/staleness/quorum.hpp>

namespace starling {

quorum quorum::read(const config::section& keys, const config::cluster& cluster,
                    const robust_aggregation& aggregation) {
  const int workers = cluster.workers_asked();
  const int faulty = aggregation.faulty();
  const bool is_given = keys.has("quorum");
  // A number of liars that Starling has chosen must not cost the gradients of honest workers.
  const int usual = cluster.aggregation.byzantine ? workers - faulty : workers;
  quorum seats{
      .workers = workers,
      .size = static_cast<int>(keys.get("quorum", config::whole{.min = 1, .max = workers}, usual)),
      .floor = aggregation.rows_needed(),
      .has_liars = faulty > 0,
      .deadline = keys.find("deadline", config::time_span{})};
  if (seats.has_liars && !seats.deadline)
    seats.deadline = cluster.network.timeout;
  // A rule with a pivot waits for that worker, and meanwhile others arrive.
  auto objection = aggregation.rule().objection(seats.size, faulty);
  if (!objection && aggregation.rule().pivot())
    objection = aggregation.rule().objection(workers, faulty);
  if (!objection)
    return seats;
  auto lower = std::string("lower `byzantine`");
  for (const std::string own_key : {"m", "pivot", "bucket_size"})
    lower += keys.has(own_key) ? " or `" + own_key + "`" : "";
  if (seats.size >= seats.floor)
    keys.refuse("rule", *objection + "; lower `quorum`, or choose another rule");
  else if (is_given)
    keys.refuse("quorum", *objection + ", the quorum; raise it, or " + lower);
  else if (cluster.is_sampled())
    keys.refuse("sample",
                fmt::format("{}, the sample less {} who may stay silent; raise it to {}, or {}",
                            *objection, faulty, seats.floor + faulty, lower));
  else
    keys.refuse(keys.has("byzantine") ? "byzantine" : "rule",
                fmt::format("{}, the quorum of {} workers less {} who may stay silent; use {} "
                            "workers, or {}",
                            *objection, workers, faulty, seats.floor + faulty, lower));
  return seats;
}

} // namespace starling
