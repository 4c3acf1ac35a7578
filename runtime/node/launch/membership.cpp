#include <algorithm>
#include <cstdlib>
#include <fstream>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/config/text.hpp>
#include <starling/runtime/node/hosting/options.hpp>
#include <starling/runtime/node/launch/membership.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>

namespace starling {

std::optional<membership> membership::read(const std::filesystem::path& folder) {
  const auto file = folder / "member.json";
  if (!exists(file))
    return std::nullopt;
  try {
    const auto all = nlohmann::json::parse(std::ifstream(file));
    membership result{.node = all.at("node"),
                      .admitters = all.at("admitters"),
                      .out = all.at("out").get<std::string>(),
                      .assignments = all.at("set"),
                      .is_quiet = all.at("quiet")};
    for (const auto& [name, where] : all.at("addresses").items())
      result.addresses[name] = config::parse_address(where).value();
    if (!std::ranges::all_of(result.admitters,
                             [&](const auto& name) { return result.addresses.contains(name); }))
      throw std::runtime_error("an address is missing");
    return result;
  } catch (const std::exception& failure) {
    throw config::error(fmt::format("{} cannot be read ({}); remove {}, and join with a new token",
                                    file.string(), config::printable(failure.what()),
                                    folder.string()));
  }
}

void membership::write(const std::filesystem::path& folder) const {
  nlohmann::json all{{"format", 1},         {"node", node},       {"admitters", admitters},
                     {"out", out.string()}, {"set", assignments}, {"quiet", is_quiet}};
  for (const auto& [name, where] : addresses)
    all["addresses"][name] = to_string(where);
  write_text_file(folder / "member.json", all.dump(2) + "\n");
}

void act_as_member(host_options& options, const std::filesystem::path& folder) {
  auto own = membership::read(folder);
  if (!own)
    throw config::error(fmt::format("{} has no identity; run `starling join`", folder.string()));
  auto& source = options.source;
  source.file = settings_in(folder);
  source.text.reset();
  source.is_foreign = true;
  source.out = own->out;
  source.assignments.insert(source.assignments.end(), own->assignments.begin(),
                            own->assignments.end());
  source.assignments.push_back("network.tls.dir=" + config::to_toml(folder.string()));
  options.name = own->node;
  options.quiet |= own->is_quiet;
  options.earlier = earlier_results::resume_unfinished;
  options.deployed = standalone(std::move(own->addresses));
}

void defer_to_join(host_options& options) {
  const char* folder = std::getenv(membership_variable); // NOLINT(concurrency-mt-unsafe)
  if (folder != nullptr && *folder != '\0')
    act_as_member(options, folder);
}

} // namespace starling
