// What the Python and the C++ loops share, without either framework.

#include <fstream>

#include <starling/runtime/node/loop/loop_driver.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/runtime/training/libtorch_backend.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/scratch_folder.hpp>

namespace starling::test::loop_tests {
namespace {

namespace fs = std::filesystem;
using integers = std::vector<int64_t>;

named_tensor buffer_named(std::string name, std::string_view type_name) {
  const auto* type = element_type::named(type_name);
  return {.name = std::move(name),
          .home = type->is_real ? storage::real_buffers : storage::integer_buffers,
          .type = type};
}

buffer_set buffers_with(const floats& reals, const integers& counts) {
  return {tensor::of(reals), tensor::of(counts)};
}

/// One worker, whose model is a single parameter that starts at 0.
loop_driver driver_in(const fs::path& folder, bool can_score) {
  constexpr auto cluster = R"(
    run = {steps = 4, eval_every = 2}
    model.kind = "external"
    optimizer.lr = 1
    node = [{name = "all", servers = 1, workers = 1}]
  )";
  constexpr auto description = R"({"frozen": {}, "optimizer": null, "tensors": [
    {"name": "w", "aliases": [], "shape": [1], "dtype": "float32", "group": 0}]})";
  return {{.options = {.backend = libtorch_backend,
                       .source = {.file = "cluster.toml", .text = cluster, .out = folder},
                       .quiet = true},
           .first = zeros_like({.parameters = 1}),
           .can_score = can_score},
          {.describe = [] { return description; }}};
}

/// The first bytes of what `torch.save` writes for a loop's state.
void write_loop_state(const fs::path& file, const std::string& run_id) {
  std::ofstream(file) << "PK..formatq\x01K\x01X....run_idq\x02X...." << run_id;
}

} // namespace

TEST_CASE("a buffer's target moves the shared value as far as the worker's own has moved") {
  const layout tensors{buffer_named("bn.running_var", "float32"),
                       buffer_named("bn.num_batches_tracked", "int64"),
                       buffer_named("average", "float32")};
  const auto loaded = buffers_with({8, 8}, {6});
  buffer_state now{buffers_with({5, 5}, {8}), {{"bn.", 0.5}}};
  const auto changes = buffer_changes(tensors, loaded, now, 0.125, false);
  CHECK(values_of(changes.reals) == floats{-16, -16});
  CHECK(changes.integers.data<int64_t>()[0] == 2);

  // Two batches of variance 4 take 8 to 5 at a momentum of 0.5.
  CHECK(values_of(buffer_changes(tensors, loaded, now, 0.125, true).reals) == floats{4, 5});
  now = {buffers_with({7, 5}, {8}), {{"bn.", 0}}}; // And to 7 in the mean of all 8 batches.
  CHECK(values_of(buffer_changes(tensors, loaded, now, 0.125, true).reals) == floats{4, 5});
}

TEST_CASE("what a buffer's own type has rounded away is not sent as a change") {
  const layout tensors{buffer_named("scale", "bfloat16"), buffer_named("same", "bool"),
                       buffer_named("cleared", "bool"), buffer_named("wrapped", "uint8")};
  const auto changes = buffer_changes(tensors, buffers_with({1.001F}, {3, 3, 257}),
                                      {buffers_with({1}, {1, 0, 1})}, 0.1F, false);
  CHECK(values_of(changes.reals) == floats{1.001F});
  const auto* increments = changes.integers.data<int64_t>();
  CHECK(integers(increments, increments + 3) == integers{0, -3, 0});
}

TEST_CASE("a driver takes a loop to the end of its run, and has it score on the way") {
  const scratch_folder folder;
  auto driver = driver_in(folder.path, true);
  floats trained_on;
  std::map<int64_t, float> scored;
  float last = 0;
  const loop_driver::callbacks model{
      .begin = [&](const weights& values) { trained_on.push_back(*values.parameters.data()); },
      .score =
          [&](const weights& values) {
            scored[driver.step()] = *values.parameters.data();
            return loop_driver::named_numbers{{"test_loss", 1}};
          },
      .finish = [&](const weights& values) { last = *values.parameters.data(); }};
  while (driver.receive(model)) {
    REQUIRE(driver.receive(model)); // As between local steps: it neither waits nor loads again.
    driver.count_batch();
    driver.submit({.gradient = tensor_of({-1})}, {});
  }
  CHECK(driver.result().end.status == run_status::finished);
  CHECK(trained_on == floats{0, 1, 2, 3});
  CHECK(scored == std::map<int64_t, float>{{2, 2}, {4, 4}});
  CHECK(last == 4);
  CHECK(driver.so_far().batches == 4);
}

TEST_CASE("a driver refuses metrics that a line of metrics.jsonl cannot hold") {
  const scratch_folder folder;
  auto driver = driver_in(folder.path, false);
  const auto refusal = [&](size_t count, const std::string& name) {
    return message_of<config::error>(
        [&] { driver.log(loop_driver::named_numbers(count, {name, 1})); });
  };
  CHECK_NOTHROW(driver.log(loop_driver::named_numbers(100, {std::string(100, 'x'), 1})));
  require_mention(refusal(101, "x"), "at most 100");
  require_mention(refusal(1, std::string(101, 'x')), "up to 100 bytes");
  require_mention(refusal(1, "actor"), "cannot be named 'actor'");
  driver.interrupt(false);
  driver.wait_until_stopped();
}

TEST_CASE("a loop keeps its last three states, and is offered the nearest of its own run first") {
  const scratch_folder folder;
  const auto files_of_run = [&](run_id id) {
    auto node = std::make_shared<node_store>(folder.path, config::node{.servers = {0, 1}}, 0);
    node->identity()->propose(id);
    return loop_checkpoints(folder.path, node);
  };
  const auto offered = [](const loop_checkpoints& from, int64_t step) {
    integers steps;
    from.load_nearest(step, [&](const fs::path& file) {
      steps.push_back(checkpoint_series::step_of(file));
      return false;
    });
    return steps;
  };
  const auto files = files_of_run(7);
  files_of_run(8).save(1, write_loop_state);
  CHECK(offered(files, 1).empty());
  write_text_file(files.folder() / "step-0000000000020.pt", "mine");
  for (const int step : {10, 20, 30, 40})
    files.save(step, write_loop_state);
  CHECK(offered(files, 27) == integers{30, 20, 40});
  files.save(25, write_loop_state);
  CHECK_THROWS(files.save(26, [](auto&&...) { throw std::runtime_error("the disk is full"); }));
  CHECK(offered(files, 40) == integers{25, 20});
  files.clear();
  CHECK(files_in(files.folder()) == std::vector{files.folder() / "step-0000000000020.yours.pt"});
}

} // namespace starling::test::loop_tests
