#include <system_error>

#include <fcntl.h>

#include <starling/runtime/storage/folder/parked_weights.hpp>
#include <starling/runtime/system/file_descriptor.hpp>

namespace starling {
namespace {

constexpr size_t parked_bytes_min = size_t{16} << 20U;
/// Checkpoints and results need the disk more.
constexpr size_t room_in_models = 8;

/// `move` is pread or pwrite, which take at most 2 GB at a time.
bool move_all(const file_descriptor& file, tensor& values, auto move) {
  for (size_t done = 0; done < values.size_bytes();) {
    const ssize_t count = move(file.get(), values.mutable_data<char>() + done,
                               values.size_bytes() - done, static_cast<off_t>(done));
    if (count <= 0)
      return false;
    done += static_cast<size_t>(count);
  }
  return true;
}

} // namespace

std::function<weights()> park(weights values, std::filesystem::path folder) {
  std::error_code is_unknown;
  for (folder = absolute(folder); !exists(folder, is_unknown) && folder.has_relative_path();)
    folder = folder.parent_path();
  auto parameters = values.parameters.to({});
  const size_t bytes = parameters.size_bytes();
  const auto file = std::make_shared<file_descriptor>();
  if (bytes >= parked_bytes_min && space(folder, is_unknown).available >= room_in_models * bytes)
    *file = file_descriptor(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!file->is_open() || !move_all(*file, parameters, pwrite))
    return [values = std::move(values)] { return values; };
  return [file, size = parameters.size(), buffers = values.buffers] {
    weights fetched{.parameters = tensor::uninitialized(size), .buffers = buffers};
    if (!move_all(*file, fetched.parameters, pread))
      throw std::system_error(errno, std::generic_category(), "cannot read the first weights back");
    return fetched;
  };
}

} // namespace starling
