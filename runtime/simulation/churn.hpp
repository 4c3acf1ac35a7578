#pragma once

#include <functional>
#include <map>

#include <starling/actors/protocol/admission_desk.hpp>
#include <starling/actors/shell/virtual_system.hpp>
#include <starling/runtime/node/hosting/local_actors.hpp>

namespace starling {

/// Replaces the machines of open groups that have a `lifetime`. Each newcomer spends a token, as a
/// real one does, and gets its name from whichever server or peer admits at the time.
class churn {
public:
  /// Ends the first node, with or without a farewell, and starts the second in its place.
  using replacer =
      std::function<void(const config::node& gone, const config::node& next, bool is_sudden)>;

  /// The references must outlive it. Make it before any actor.
  churn(virtual_system& clock, const plan& run, const local_actors& actors,
        std::shared_ptr<admission_desk> desk, replacer replace);

  int64_t joins() const { return joins_; }

private:
  void await_end(const config::node& spec);
  void poll();
  void take(const admission_answer& answer);

  virtual_system& clock_;
  const plan& plan_;
  const local_actors& actors_;
  std::shared_ptr<admission_desk> desk_;
  replacer replace_;
  random_stream draws_;
  std::set<std::string> uninvited_;            ///< Groups that have no token yet.
  std::map<std::string, config::node> ending_; ///< By name, which is the id of the order to join.
  bool is_admitting_ = false;
  int64_t joins_ = 0;
};

} // namespace starling
