#include <CLI/CLI.hpp>
#include <spdlog/spdlog.h>

#include <starling/runtime/hosting/console.hpp>
#include <starling/tools/bench/bench.hpp>
#include <starling/tools/cli/commands.hpp>
#include <starling/tools/cli/signals.hpp>

namespace starling::cli {
namespace {

CLI::App& add_file_command(CLI::App& app, const char* name, const char* purpose, options& given) {
  auto& command = *app.add_subcommand(name, purpose);
  command.add_option("FILE", given.file, "The cluster file")->required();
  command.add_option("--set", given.assignments, "Change a key, as in run.seed=3; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  return command;
}

CLI::App& add_training_command(CLI::App& app, const char* name, const char* purpose,
                               options& given) {
  auto& command = add_file_command(app, name, purpose, given);
  command.add_option("--out", given.out, "Where to write the results")->type_name("DIR");
  auto* resume = command.add_flag("--resume", given.resume, "Go on from the last checkpoint there");
  command.add_flag("--overwrite", given.overwrite, "Replace the results that are there")
      ->excludes(resume);
  command.add_flag("--quiet", given.quiet, "Print only warnings and errors");
  return command;
}

int dispatch(int argc, char** argv) {
  CLI::App app(
      "Trains one PyTorch model on machines that are slow, flaky, badly connected or untrusted.",
      "starling");
  app.set_version_flag("--version", "starling " STARLING_VERSION);
  app.require_subcommand(0, 1);
  options given;
  auto& run = add_training_command(app, "run", "Run the whole cluster on this machine", given);
  run.add_flag("--processes", given.processes, "Give each node a process, on loopback ports");
  run.footer(
      "For an external model, add -- COMMAND, as in `-- python train.py`. It is run for each node "
      "that trains.");
  auto& node = add_training_command(app, "node", "Run one node of the cluster", given);
  node.add_option(
          "--name", given.name,
          "Which, or a group to take any free place in; by default, that at the launcher's rank")
      ->type_name("NODE");
  node.add_option_function<std::string>(
          "--supervised",
          [&](const std::string& ports) { given.parent = std::make_shared<parent_process>(ports); })
      ->group("");
  auto& simulate =
      add_training_command(app, "simulate", "Run the whole cluster in virtual time", given);
  auto& check = add_file_command(app, "check", "Validate a cluster file and print its plan", given);
  bench::options measured;
  auto& bench = *app.add_subcommand("bench", "Measure the kernels and the wire");
  bench.add_option("PART", measured.part, "What to measure; by default, updates and wire")
      ->check(CLI::IsMember({"updates", "wire", "aggregation", "compression"}));
  auto* size = bench.add_option("--parameters", measured.parameters,
                                "The size of the model: 25 million, or 4 million for aggregation");
  size->check(CLI::Range(int64_t{1}, int64_t{250'000'000}));
  bench.add_flag("--cuda", measured.cuda, "Run the kernels on the first GPU");
  bench.add_flag("--json", measured.json, "Print JSON in place of a table");
  char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
  const bool has_command = argc > 1 && argv[1] == run.get_name() && dashes != argv + argc;
  if (has_command)
    given.command.assign(dashes + 1, argv + argc);
  try {
    app.parse(has_command ? static_cast<int>(dashes - argv) : argc, argv);
  } catch (const CLI::ParseError& failure) {
    return app.exit(failure) == 0 ? exit_finished : exit_usage;
  }
  start_logging(given.quiet);
  given.stop_requested = signalled_stop;
  given.on_end = [](const ending& end) {
    exit_within(std::chrono::seconds(3), code_of(end.status));
  };
  given.simulated = simulate.parsed();
  if (run.parsed() || simulate.parsed())
    return run_command(given);
  if (node.parsed())
    return node_command(given);
  if (check.parsed())
    return check_command(given);
  if (bench.parsed()) {
    if (measured.part == "aggregation" && size->empty())
      measured.parameters = bench::aggregation_parameters;
    bench::run(measured);
    return exit_finished;
  }
  fmt::print(stderr, "{}", app.help());
  return exit_usage;
}

} // namespace
} // namespace starling::cli

int main(int argc, char** argv) {
  using namespace starling;
  try {
    return cli::dispatch(argc, argv);
  } catch (const config::error& mistake) {
    spdlog::error("{}", mistake.what());
    return cli::exit_usage;
  } catch (const std::exception& failure) {
    spdlog::error("{}", failure.what());
    return cli::exit_failed;
  }
}
