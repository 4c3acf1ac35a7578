#include <fstream>
#include <mutex>

#include <dlfcn.h>

#include <fmt/format.h>

#include <starling/config/error.hpp>
#include <starling/runtime/node/workload/learner.hpp>
#include <starling/runtime/system/cores.hpp>
#include <starling/runtime/training/data/built_in.hpp>
#include <starling/runtime/training/data/tensor_files.hpp>
#include <starling/runtime/training/on_demand.hpp>

namespace starling {
namespace {

/// Empty in a build without PyTorch.
constexpr std::string_view fitting_release = STARLING_TORCH_VERSION;

/// Such as "2.6.0" for `__version__ = '2.6.0.dev1+cu124'`. Empty if the folder has no PyTorch.
std::string release_in(const std::filesystem::path& folder) {
  std::ifstream file(folder / "version.py");
  for (std::string line; !folder.empty() && std::getline(file, line);) {
    if (const auto first = line.find_first_of("0123456789");
        line.starts_with("__version__") && first != std::string::npos)
      return line.substr(
          first,
          line.find_last_not_of('.', line.find_first_not_of("0123456789.", first) - 1) + 1 - first);
  }
  return {};
}

void require_fit(const std::filesystem::path& folder) {
  constexpr auto users = "built-in and TorchScript models, and the benchmarks against LibTorch,";
  constexpr auto others = "A script of your own works with any PyTorch from 2.6 on";
  if (fitting_release.empty())
    throw config::error(fmt::format(
        "{} are not in this build of Starling; install PyTorch 2.11 or later, and then build "
        "Starling again. {}",
        users, others));
  if (const auto found = release_in(folder); found != fitting_release)
    throw config::error(fmt::format(
        "{0} need PyTorch {1}, and {2}; run `pip install torch=={1}`, or build Starling from its "
        "source against PyTorch 2.11 or later. {3}",
        users, fitting_release,
        found.empty() ? "there is none here" : fmt::format("{} is {}", folder.string(), found),
        others));
}

void* open_library(const std::filesystem::path& file, int scope = RTLD_LOCAL) {
  void* handle = dlopen(file.c_str(), RTLD_NOW | scope);
  if (handle == nullptr)
    throw config::error(fmt::format(
        "the built-in models cannot be loaded: {}; install PyTorch {} from PyPI, or build Starling "
        "from its source against yours",
        dlerror(), fitting_release)); // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  return handle;
}

class library_loader {
public:
  void use(std::filesystem::path folder) {
    const std::scoped_lock lock(mutex_);
    folder_ = std::move(folder);
  }

  void pool_memory() {
    const std::scoped_lock lock(mutex_);
    pools_memory_ = true;
  }

  void* symbol(const char* name) {
    load();
    return dlsym(handle_, name);
  }

  const training_backend& load() {
    const std::scoped_lock lock(mutex_);
    if (library_ == nullptr)
      open();
    return library_->backend;
  }

  void set_threads(int count) {
    const std::scoped_lock lock(mutex_);
    threads_ = count;
    limit_kernel_threads(count);
    if (library_ != nullptr)
      library_->backend.configure_libtorch(count);
  }

  int threads() {
    const std::scoped_lock lock(mutex_);
    return library_ != nullptr ? library_->backend.libtorch_threads()
                               : threads_.value_or(usable_cores());
  }

  void adopt_threads() {
    const std::scoped_lock lock(mutex_);
    limit_kernel_threads(threads_);
    if (library_ != nullptr)
      library_->backend.adopt_trainer_threads();
  }

private:
  void open() {
    require_fit(folder_);
    // In the wheel, the library does not name LibTorch, and takes its symbols from the process.
    open_library(folder_ / "lib/libtorch_cpu.so", RTLD_GLOBAL);
    Dl_info self{};
    dladdr(reinterpret_cast<void*>(&use_pytorch_in), &self);
    handle_ = open_library(
        std::filesystem::path(self.dli_fname).replace_filename("libstarling_torch.so"));
    library_ =
        reinterpret_cast<const torch_library* (*)()>(dlsym(handle_, "starling_torch_library"))();
    if (pools_memory_)
      library_->pool_torch_memory();
    if (threads_)
      library_->backend.configure_libtorch(*threads_);
  }

  std::mutex mutex_;
  std::filesystem::path folder_ = STARLING_TORCH_FOLDER;
  bool pools_memory_ = false;
  std::optional<int> threads_;
  void* handle_ = nullptr;
  const torch_library* library_ = nullptr;
};

library_loader& loader() {
  static library_loader only;
  return only;
}

} // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization,cert-err58-cpp): it is constant.
constinit const training_backend on_demand_backend{
    .load_dataset = load_dataset,
    .read_training_file = read_training_file,
    .read_test_file = read_test_file,
    .make_module_learner =
        [](const workload& task, const placement& where) {
          return loader().load().make_module_learner(task, where);
        },
    .gpus_of_libtorch = [] { return loader().load().gpus_of_libtorch(); },
    .configure_libtorch = [](int threads) { loader().set_threads(threads); },
    .libtorch_threads = [] { return loader().threads(); },
    .adopt_trainer_threads = [] { loader().adopt_threads(); }};

void use_pytorch_in(std::filesystem::path folder) {
  loader().use(std::move(folder));
}

void pool_torch_memory_on_demand() {
  loader().pool_memory();
}

void* torch_library_symbol(const char* name) {
  return loader().symbol(name);
}

} // namespace starling
