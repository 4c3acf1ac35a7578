#include <fmt/format.h>

#include <starling/actors/algorithms/staleness/quorum.hpp>

namespace starling {

namespace {

/// The most gradients that the rule can take, if that is no more than `workers`.
int capacity_of(const robust_aggregation& aggregation, int workers) {
  int rows = aggregation.rows_needed();
  while (aggregation.is_on() && rows < workers &&
         !aggregation.rule().objection(rows + 1, aggregation.faulty()))
    ++rows;
  return aggregation.is_on() ? std::min(rows, workers) : workers;
}

} // namespace

quorum quorum::read(const config::section& keys, const config::cluster& cluster,
                    const robust_aggregation& aggregation) {
  const int workers = cluster.workers_asked();
  const int faulty = aggregation.faulty();
  const bool is_given = keys.has("quorum");
  // A number of liars that Starling has chosen must not cost the gradients of honest workers.
  int usual = cluster.aggregation.byzantine ? workers - faulty : workers;
  if (cluster.is_open())
    usual = capacity_of(aggregation, usual);
  quorum seats{.size = static_cast<int>(
                   keys.only_with(!cluster.protocol.global_batch, "no protocol.global_batch")
                       .get("quorum", config::whole{.min = 1, .max = workers}, usual)),
               .floor = aggregation.rows_needed(),
               .deadline = keys.find("deadline", config::time_span{})};
  if (faulty > 0) {
    seats.margin = cluster.is_open() ? faulty : workers - seats.size;
    seats.deadline = seats.deadline.value_or(cluster.network.timeout);
  }
  if (cluster.is_open() && aggregation.rule().pivot() >= cluster.listed_trainers())
    keys.refuse("pivot", "must be a worker that the file lists, and not one of an open group");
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
