#include <fstream>

#include <poll.h>

#include <starling/actors/faults/fault_schedule.hpp>
#include <starling/kernels/random.hpp>
#include <starling/runtime/node/progress/checkpoint_interval.hpp>
#include <starling/runtime/system/cgroups.hpp>
#include <starling/runtime/transport/sockets/socket_owner.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/scratch_folder.hpp>

namespace starling::test::limits_tests {
namespace {

using namespace std::chrono_literals;

void write_files(const std::filesystem::path& root,
                 const std::map<std::string, std::string>& files) {
  for (const auto& [name, text] : files) {
    create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
}

/// A few random ranges, and the same actors one by one.
std::pair<member_set, std::set<member>> random_members(random_stream& draws) {
  member_set ranges;
  std::set<member> plain;
  for (int turn = 0; turn < 5; ++turn) {
    const auto kind = static_cast<role>(draws.bits() % 2);
    const config::rank_range ranks{static_cast<int>(draws.bits() % 12),
                                   static_cast<int>(draws.bits() % 5)};
    ranges.insert(kind, ranks);
    for (int rank = ranks.first; rank < ranks.end(); ++rank)
      plain.insert({kind, rank});
  }
  return {ranges, plain};
}

} // namespace

TEST_CASE("under cgroup v2, the lowest limit on the way to the root counts") {
  const scratch_folder root;
  write_files(root.path, {{"proc/self/cgroup", "0::/pod/job/task"},
                          {"proc/self/mountinfo", "30 20 0:26 / /cg rw shared:4 - cgroup2 none rw"},
                          {"cg/pod/job/task/cpu.max", "max 100000"},
                          {"cg/pod/job/task/pids.max", "max"}});
  CHECK(!cpu_quota(root.path));
  CHECK(!pids_max(root.path));
  write_files(root.path, {{"cg/pod/cpu.max", "150000 100000"},
                          {"cg/pod/job/cpu.max", "400000 100000"},
                          {"cg/other/cpu.max", "10000 100000"},
                          {"cg/pod/job/pids.max", "64"}});
  CHECK(cpu_quota(root.path) == 1.5);
  CHECK(pids_max(root.path) == 64);
}

TEST_CASE("under cgroup v1, a container sees its own cgroup at the top of the mount") {
  const scratch_folder root;
  write_files(root.path, {{"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc/inner\n0::/"},
                          {"proc/self/mountinfo",
                           "31 20 0:27 / /cg/set ro - cgroup cgroup rw,cpuset\n"
                           "32 20 0:28 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct"},
                          {"cg/cpu/cpu.cfs_quota_us", "-1"},
                          {"cg/cpu/cpu.cfs_period_us", "100000"}});
  CHECK(!cpu_quota(root.path));
  write_files(root.path, {{"cg/cpu/inner/cpu.cfs_quota_us", "100000"},
                          {"cg/cpu/inner/cpu.cfs_period_us", "50000"}});
  CHECK(cpu_quota(root.path) == 2);
}

TEST_CASE("a socket has an owner only while a process holds it, by either way of asking") {
  const auto ask = GENERATE(&wire::owner_of_other_end, &wire::listed_owner_of_other_end);
  const auto [listens_at, dials] = GENERATE(table<std::string, std::string>(
      {{"127.0.0.1", "127.0.0.1"}, {"::1", "::1"}, {"127.0.0.1", "::ffff:127.0.0.1"}}));
  if (dials.starts_with(':') && !std::filesystem::exists("/proc/net/if_inet6"))
    return;
  CAPTURE(dials);
  const auto doors = wire::listen_on({listens_at});
  auto caller = wire::dial({dials, wire::port_of(doors[0])}, 30s, wire::trust::everyone);
  CHECK(!ask(caller.get()));
  pollfd knock{.fd = doors[0].get(), .events = POLLIN};
  poll(&knock, 1, 30'000);
  const auto accepted = wire::accept_from(doors[0]);
  CHECK(ask(caller.get()) == geteuid());
  CHECK(ask(accepted.get()) == geteuid());
  close(caller.release());
  CHECK(!ask(accepted.get()));
}

TEST_CASE("the interval between checkpoints is 100 times their cost, within bounds") {
  const auto is_due_after = [](const checkpoint_interval& every, duration time) {
    return every.is_due({}, {1, time}) && !every.is_due({}, {1, time - 1ms});
  };
  const auto after_costs = [](checkpoint_interval every, const std::vector<duration>& costs) {
    for (const auto cost : costs)
      every.note_cost(cost);
    return every;
  };
  CHECK(is_due_after({}, 30s));
  CHECK(is_due_after(after_costs({}, {1ms}), 30s));
  CHECK(is_due_after(after_costs({}, {2s}), 200s));
  CHECK(is_due_after(after_costs({}, {1min}), 10min));
  CHECK(is_due_after(after_costs({}, {1s, 1min}), 100s));
  CHECK(is_due_after(after_costs({{}, 5}, {1s}), 500s));
  CHECK(is_due_after(after_costs(config::interval{.time = 5s}, {1s}), 5s));
}

TEST_CASE("ranges of actors behave as a set of them does") {
  random_stream draws(1, "ranges");
  for (int turn = 0; turn < 500; ++turn) {
    const auto [ranges, plain] = random_members(draws);
    auto [other_ranges, other_plain] = random_members(draws);
    REQUIRE(ranges.members() == plain);
    REQUIRE(ranges.size() == plain.size());
    std::set<member> difference;
    std::ranges::set_difference(plain, other_plain, std::inserter(difference, difference.end()));
    REQUIRE(ranges.without(other_ranges).members() == difference);
    const fault_schedules schedules(
        {{.targets = ranges}, {.kind = fault_kind::freeze, .targets = other_ranges}});
    for (int index = 0; index < 36; ++index) {
      const member who{static_cast<role>(index % 2), index / 2};
      REQUIRE(ranges.contains(who) == plain.contains(who));
      REQUIRE(schedules.of(who)->counts.contains(fault_kind::crash) == plain.contains(who));
      REQUIRE(schedules.of(who)->counts.contains(fault_kind::freeze) == other_plain.contains(who));
    }
  }
}

TEST_CASE("a thousand faults on 20,000 workers are a range each, and one schedule") {
  std::string text =
      "run.steps = 1\nnode = [{name = 'hub', servers = 1}, "
      "{name = 'w', count = 20000, workers = 1}]\n";
  for (int second = 1000; second > 0; --second)
    text += "[[fault]]\nkind = 'freeze'\ntargets = ['w']\nat = '" + std::to_string(second) + "s'\n";
  config::document file(text, "many.toml");
  const auto faults = read_faults(file, config::read_cluster(file));
  CHECK(faults.at(999).targets.ranges() == std::map<member, int>{{member::worker(0), 20'000}});
  const fault_schedules schedules(faults);
  CHECK(schedules.of(member::worker(0)) == schedules.of(member::worker(19'999)));
  CHECK(schedules.of(member::worker(0))->by_time.front()->at == 1s);
  CHECK(schedules.of(member::server(0))->counts.empty());
}

} // namespace starling::test::limits_tests
