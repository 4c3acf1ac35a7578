#include <starling/config/member.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/node_store.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {
namespace {

namespace fs = std::filesystem;

/// Holds the id of the last run in which this machine had that place.
fs::path mark_of(const fs::path& root, const config::node& place) {
  return root / bookkeeping_folder / ("place-" + place.name);
}

} // namespace

node_store::node_store(fs::path root, config::node self, int liars, script_digests script,
                       std::vector<config::node> places)
    : root_(std::move(root)),
      self_(std::move(self)),
      script_(std::move(script)),
      places_(std::move(places)),
      identity_(std::make_shared<run_identity>(self_.owners().count > 0, liars)) {}

run_id node_store::run() {
  const auto id = identity_->settle();
  const std::scoped_lock lock(mutex_);
  if (places_.empty() || prepared_for_ == id)
    return id;
  const auto is_marked = [&](const config::node& place) {
    return parse_run_id(head_of_file(mark_of(root_, place))) == id;
  };
  if (!is_marked(self_)) {
    const auto turn = take_turn(root_);
    for (const auto& place : places_) {
      if (!is_marked(place))
        continue;
      if (file_lock hold(root_ / "nodes" / place.name / "lock");
          hold.try_take(file_lock::access::exclusive)) {
        take_over_from(place);
        break;
      }
    }
    write_text_file(mark_of(root_, self_), to_hex(id));
  }
  prepared_for_ = id;
  return id;
}

// The files are copied, not moved: in a folder that several machines share, they may be those of
// another worker, which will want them when it is back.
void node_store::take_over_from(const config::node& earlier) const {
  const auto from = root_ / "nodes" / earlier.name;
  const auto to = root_ / "nodes" / self_.name;
  std::map<fs::path, std::string> folders{{"loop", "loop"}};
  for (int index = 0; index < self_.workers.count; ++index)
    folders[to_string(member::worker(earlier.workers.first + index))] =
        to_string(member::worker(self_.workers.first + index));
  const auto files = own_checkpoints_of(from);
  if (!files.empty()) {
    logger().info("this machine was node {} before, and goes on with that state", earlier.name);
    for (const auto& file : own_checkpoints_of(to))
      fs::remove(file);
  }
  for (const auto& file : files) {
    if (const auto folder = folders.find(file.parent_path().filename()); folder != folders.end()) {
      const auto copy = to / "checkpoints" / folder->second / file.filename();
      create_directories(copy.parent_path());
      make_room_for(copy);
      copy_file(file, copy);
    }
  }
  fs::remove(mark_of(root_, earlier));
}

void prefer_own_places(const fs::path& root, std::vector<config::node>& candidates) {
  std::map<std::string, fs::file_time_type> last_taken; // The earliest of times without a mark.
  for (std::error_code is_absent; const auto& place : candidates)
    last_taken[place.name] = last_write_time(mark_of(root, place), is_absent);
  std::ranges::stable_sort(candidates, std::greater{},
                           [&](const config::node& place) { return last_taken.at(place.name); });
}

void record_run_id(const fs::path& root, run_id id) {
  write_text_file(root / bookkeeping_folder / "run", to_hex(id));
}

std::optional<run_id> recorded_run_id(const fs::path& root) {
  return parse_run_id(head_of_file(root / bookkeeping_folder / "run"));
}

file_lock take_turn(const fs::path& root) {
  file_lock turn(root / bookkeeping_folder / "turn");
  turn.take(file_lock::access::exclusive);
  return turn;
}

} // namespace starling
