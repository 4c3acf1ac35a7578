// The choice of a device, from what PyTorch and the kernels each say of the GPUs.

#include <starling/runtime/node/workload/placement.hpp>
#include <starling/test/support/catch.hpp>

namespace starling::test::placement_tests {
namespace {

using wish = config::device_request::kind;

visible_gpus seeing(int count, const std::string& obstacle = "") {
  return {.count = count,
          .obstacle = [=](device where) { return where.gpu < count ? obstacle : "no such GPU"; }};
}

/// The GPU of the model, that of the kernels, and the reason.
using choice = std::tuple<int, int, std::string>;

choice choice_of(const placement& where) {
  return {where.modules.gpu, where.kernels.gpu, where.reason};
}

} // namespace

TEST_CASE("auto takes the GPU at the local rank, if both sides can use it") {
  const config::device_request third{.wanted = wish::automatic, .gpu = 3};
  CHECK(choice_of(place(third, seeing(2), seeing(2))) == choice{1, 1, ""});
  CHECK(choice_of(place(third, seeing(2), std::nullopt)) == choice{-1, 1, ""});
  CHECK(choice_of(place(third, seeing(0), seeing(0))) == choice{-1, -1, ""});
  CHECK(choice_of(place({.wanted = wish::cpu}, seeing(2), seeing(2))) == choice{-1, -1, ""});
}

TEST_CASE("auto passes over a GPU that one side cannot use, and says why") {
  const config::device_request any{.wanted = wish::automatic};
  CHECK(choice_of(place(any, seeing(1), seeing(0))) ==
        choice{-1, -1, "PyTorch cannot use cuda:0: no such GPU"});
  CHECK(choice_of(place(any, seeing(1), seeing(1, "too old"))) ==
        choice{-1, -1, "PyTorch cannot use cuda:0: too old"});
  CHECK(choice_of(place(any, seeing(1, "no image"), seeing(1))) ==
        choice{0, -1, "Starling's kernels cannot use cuda:0: no image"});
  CHECK(choice_of(place(any, seeing(0), seeing(1))) ==
        choice{0, -1, "Starling's kernels cannot use cuda:0: no such GPU"});
}

TEST_CASE("beside an application, the kernels follow its model") {
  const config::device_request any{.wanted = wish::automatic};
  CHECK(choice_of(place_beside({.gpu = 1}, any, seeing(2), seeing(2))) == choice{1, 1, ""});
  CHECK(choice_of(place_beside({}, any, seeing(2), seeing(2))) == choice{-1, -1, ""});
  CHECK(choice_of(place_beside({.gpu = 1}, {.wanted = wish::cpu}, seeing(2), seeing(2))) ==
        choice{1, -1, ""});
  CHECK(choice_of(place_beside({.gpu = 0}, any, seeing(1, "no image"), seeing(2))) ==
        choice{0, -1, "Starling's kernels cannot use cuda:0: no image"});
}

TEST_CASE(
    "beside an application, a plain cuda means its model's GPU, or one that PyTorch can use") {
  const config::device_request plain{.wanted = wish::cuda};
  CHECK(choice_of(place_beside({.gpu = 1}, plain, seeing(2), seeing(2))) == choice{1, 1, ""});
  CHECK_THROWS_WITH(place_beside({}, plain, seeing(2), seeing(0)),
                    Catch::Contains("PyTorch cannot use"));
}

TEST_CASE("a GPU that is asked for by name is never passed over") {
  const config::device_request second{.wanted = wish::cuda, .gpu = 1, .is_numbered = true};
  CHECK(choice_of(place(second, seeing(2), seeing(2))) == choice{1, 1, ""});
  CHECK_THROWS_WITH(place(second, seeing(2), seeing(1)),
                    Catch::Contains("PyTorch cannot use cuda:1"));
  CHECK_THROWS_WITH(place_beside({}, second, seeing(2, "no image"), seeing(2)),
                    Catch::Contains(R"(no image; use device = "auto")"));
}

} // namespace starling::test::placement_tests
