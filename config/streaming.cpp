#include <fmt/format.h>

#include <starling/config/streaming.hpp>

namespace starling::config {
namespace {

std::optional<std::string> obstacle_to_streaming(const cluster& shape) {
  if (shape.worker.local_steps == 1)
    return R"(needs local steps; add local_steps = "auto", or a number above 1, under [worker])";
  if (shape.protocol.kind != protocol_kind::sync)
    return R"(needs a server and protocol.kind = "sync"; choose that, or a number of local steps )"
           "without [streaming]";
  if (shape.is_sampled())
    return "keeps every worker at work; remove aggregation.sample";
  if (shape.replication.byzantine > 0)
    return R"(needs servers that are trusted; use replication.kind = "failover")";
  if (shape.compression.selects_at_server() || shape.compression.kind == codec_kind::custom)
    return R"(does not work with this compression.kind; use "int4" or "sparseloco")";
  return std::nullopt;
}

} // namespace

std::optional<streaming_table> read_streaming(document& file, const cluster& shape) {
  const bool is_on = file.has("streaming") || shape.worker.has_auto_steps;
  const auto keys = file.table("streaming").only_with(is_on, "its table");
  streaming_table table{
      .fragments = keys.find("fragments", whole{.min = 1, .max = streaming_table::fragments_max})};
  table.mix = keys.find("mix", below_one);
  table.delay = keys.get("delay", whole_or_auto{}, std::nullopt);
  if (!is_on)
    return std::nullopt;
  if (const auto obstacle = obstacle_to_streaming(shape))
    file.refuse(file.has("streaming") ? "streaming" : "worker.local_steps", *obstacle);
  if (table.delay && shape.worker.has_auto_steps)
    keys.refuse("delay", R"(must be "auto" if worker.local_steps is; remove this key)");
  else if (table.delay > shape.worker.local_steps)
    keys.refuse("delay", fmt::format("a fragment must be back before its next turn; lower it to at "
                                     R"(most worker.local_steps, {}, or use "auto")",
                                     shape.worker.local_steps));
  return table;
}

} // namespace starling::config
