#pragma once

#include <starling/cluster.hpp>
#include <starling/runtime/node/hosting/options.hpp>
#include <starling/runtime/training/libtorch_backend.hpp>

// Conversions between the types of the installed headers and those of the runtime.

namespace starling {

inline host_options options_of(const cluster_source& source) {
  if (source.overwrite && source.resume.value_or(false))
    throw setup_error("`resume` goes on with the run that `overwrite` removes; keep one");
  return {.backend = libtorch_backend,
          .source = {.file = source.file.empty() && source.text ? "cluster.toml" : source.file,
                     .text = source.text,
                     .assignments = source.settings,
                     .out = source.out},
          .quiet = source.quiet,
          .earlier = policy_for(source.overwrite, source.resume)};
}

inline run_end published(const ending& end) {
  return {std::string(name_of(end.status)), end.reason};
}

inline run_event published(const event& news) {
  return {to_string(news.subject), name_of(news), news.text, news.is_trouble};
}

auto with_setup_errors(auto action) {
  try {
    return action();
  } catch (const config::error& mistake) {
    throw setup_error(mistake.what());
  }
}

} // namespace starling
