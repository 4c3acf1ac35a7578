#include <starling/runtime/storage/checkpoints/loop_checkpoints.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {
namespace {

namespace fs = std::filesystem;

/// The run that has saved the file, or nothing if the file is not a loop's state. The id is read
/// from the first bytes, because unpickling another experiment's file would import its classes.
std::optional<run_id> run_of_loop_state(const fs::path& file) {
  // In pickle's protocol 2, a key is followed by q and one byte, and a string comes after X and
  // four bytes of length.
  constexpr std::string_view first_key = "formatq\x01K";
  constexpr std::string_view second_key = "run_idq";
  constexpr size_t gap = 6;
  const auto head = head_of_file(file).substr(0, 256);
  const size_t first = head.find(first_key);
  if (!head.starts_with("PK") || first == head.npos)
    return std::nullopt;
  const size_t second = first + first_key.size() + gap;
  const size_t id = second + second_key.size() + gap;
  if (id > head.size() || head.compare(second, second_key.size(), second_key) != 0)
    return 0; // The first release saved no id.
  return parse_run_id(head.substr(id, 16)).value_or(0);
}

} // namespace

void loop_checkpoints::save(int64_t step, const writer& write) const {
  const auto run = node_->run();
  files_.add(
      step,
      [&](const fs::path& file) {
        atomic_file out(file);
        write(file.string().append(partial_extension), to_hex(run));
        out.commit();
      },
      [&](const fs::path& file) {
        return checkpoint_series::step_of(file) > step || run_of_loop_state(file) != run;
      });
}

bool loop_checkpoints::load_nearest(int64_t step,
                                    const checkpoint_series::file_test& try_load) const {
  const auto run = node_->run();
  auto files = files_.newest_first();
  std::ranges::stable_sort(files, {}, [&](const fs::path& file) {
    return std::abs(checkpoint_series::step_of(file) - step);
  });
  return std::ranges::any_of(files, [&](const fs::path& file) {
    const auto saved_by = run_of_loop_state(file);
    if (!saved_by)
      logger().warn("{} is damaged: it does not begin as a loop's state", file.string());
    return saved_by == run && try_load(file);
  });
}

void loop_checkpoints::clear() const {
  node_->run(); // It may copy files into the folder, so it must not run afterwards.
  files_.remove_if([](const fs::path& /*file*/) { return true; });
}

} // namespace starling
