#include <fstream>

#include <starling/runtime/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/log.hpp>
#include <starling/runtime/output/shared_results.hpp>

namespace starling {

namespace fs = std::filesystem;

namespace {

using enum file_lock::access;

/// A run that lost its disk or its power may have stopped in the middle of a line.
void drop_torn_line(const fs::path& file) {
  std::ifstream in(file);
  uintmax_t whole_bytes = 0;
  for (std::string line; std::getline(in, line) && !in.eof();)
    whole_bytes += line.size() + 1;
  if (in.is_open())
    resize_file(file, whole_bytes);
}

} // namespace

run_folder::run_folder(const config::cluster& cluster, const std::vector<config::node>& nodes)
    : root_(cluster.run.out), own_(root_ / "nodes" / nodes.front().name) {
  int servers_here = 0;
  for (const auto& spec : nodes) {
    servers_here += spec.owners().count;
    if (!locks_.emplace_back(root_ / "nodes" / spec.name / "lock").try_take(exclusive))
      throw name_taken(fmt::format(
          "another process is running node {} in {}; stop it, or choose another folder with --out",
          spec.name, root_.string()));
  }
  has_rivals_ = servers_here < cluster.owners();
  for (int rank = 0; rank < cluster.owners(); ++rank)
    checkpoints_.push_back(checkpoint_folder(cluster, rank));
}

file_lock run_folder::take_turn() const {
  file_lock turn(root_ / "nodes" / ".turn");
  turn.take(exclusive);
  return turn;
}

bool run_folder::enter(const std::function<void()>& prepare) {
  if (!has_rivals_) {
    prepare();
    return false;
  }
  const auto turn = take_turn();
  file_lock in_use(root_ / "nodes" / ".in-use");
  const bool is_first = in_use.try_take(exclusive);
  if (is_first)
    prepare();
  else if (recorded_status(summary()) == run_status::finished)
    throw config::error(fmt::format(
        "{} holds a finished run, and one of its servers is still running; end that process, or "
        "choose another folder with --out",
        root_.string()));
  in_use.take(shared);
  in_use_ = std::move(in_use);
  return !is_first;
}

void run_folder::leave(const std::function<void(bool)>& farewell) {
  const auto turn = take_turn();
  in_use_.reset();
  farewell(file_lock(root_ / "nodes" / ".in-use").try_take(exclusive));
}

bool run_folder::can_resume(earlier_results policy) const {
  return policy == earlier_results::resume &&
         std::ranges::any_of(
             checkpoints_, [](const fs::path& folder) { return !checkpoints_in(folder).empty(); });
}

std::vector<fs::path> run_folder::in_all_nodes(const fs::path& name) const {
  std::vector<fs::path> found;
  for (const auto& node : fs::directory_iterator(own_.parent_path()))
    if (node.is_directory() && exists(node.path() / name))
      found.push_back(node.path() / name);
  return found;
}

bool run_folder::has_foreign_settings() const {
  std::ifstream in(settings());
  std::string first_line;
  return std::getline(in, first_line) && !first_line.starts_with(settings_header);
}

void run_folder::check_free(earlier_results policy, const fs::path& cluster_file) const {
  if (has_foreign_settings() && !equivalent(settings(), cluster_file))
    throw config::error(
        fmt::format("{} is yours, and the run would replace it; choose another folder with --out",
                    settings().string()));
  if (policy == earlier_results::resume && !can_resume(policy))
    for (const auto& other : in_all_nodes("checkpoints"))
      if (!checkpoints_in(other).empty())
        throw config::error(fmt::format(
            "the checkpoints are in {}, under the server's old node name; rename that folder to {}",
            other.parent_path().string(), own_.filename().string()));
  if (recorded_status(summary()) == run_status::finished && policy != earlier_results::overwrite &&
      !can_resume(policy))
    throw config::error(
        fmt::format("{} holds a finished run; choose another folder with --out, or add --overwrite",
                    root_.string()));
}

void run_folder::make_way(earlier_results policy) const {
  for (const auto& result : {summary(), model()})
    for (const auto& draft : in_all_nodes(result.filename()))
      fs::remove(draft); // Another server's result was the better, or it is in a checkpoint too.
  if (can_resume(policy)) {
    fs::remove(report());
    fs::remove(summary()); // The rest goes on growing, or is replaced at the end.
    drop_torn_line(metrics());
    drop_torn_line(pushes());
    return;
  }
  auto files = in_all_nodes("checkpoints");
  const bool is_worth_keeping =
      exists(model()) || !files.empty() || (exists(metrics()) && file_size(metrics()) > 0);
  const bool keeps = is_worth_keeping && policy != earlier_results::overwrite;
  auto shelf = root_ / "previous" / "1";
  for (int number = 2; keeps && !create_directories(shelf); ++number)
    shelf.replace_filename(std::to_string(number));
  files.insert(files.end(), {summary(), metrics(), pushes(), model(), report()});
  for (const auto& file : files) {
    if (keeps && exists(file)) {
      const auto place = shelf / file.lexically_relative(root_);
      create_directories(place.parent_path());
      fs::rename(file, place);
    }
    remove_all(file);
  }
  if (keeps && exists(settings()))
    copy_file(settings(), shelf / settings().filename());
  if (keeps)
    logger().warn("moved the earlier run in {0} to {1}; to go on with it, use --out {1} --resume",
                  root_.string(), shelf.string());
}

} // namespace starling
