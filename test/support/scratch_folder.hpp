#pragma once

#include <cstdlib>
#include <filesystem>

namespace starling::test {

/// An empty folder that goes with this object.
struct scratch_folder {
  scratch_folder() {
    std::string name = std::filesystem::temp_directory_path() / "starling-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      throw std::runtime_error("cannot make " + name);
    path = name;
  }

  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;

  ~scratch_folder() {
    std::error_code ignored;
    remove_all(path, ignored);
  }

  std::filesystem::path path;
};

} // namespace starling::test
