#include <algorithm>

#include <starling/actors/protocol/lifecycle.hpp>
#include <starling/actors/server/election.hpp>
#include <starling/actors/server/lobby.hpp>

namespace starling {
namespace {

class lobby : public lifecycle {
public:
  lobby(identity own, registrar_setup given) : lifecycle(own, nullptr), setup_(std::move(given)) {}

private:
  int add_servers() {
    comm_.members().add_all(role::server, setup_.nodes->servers());
    return setup_.nodes->servers();
  }

  void on_change(const view_change& change) override {
    if (change.now != presence::live)
      return;
    admitted_.meet(change.who);
    send_heartbeat(change.who);
  }

  void on_message(packet& message) override {
    election_.hear(message);
    if (const auto* copy = std::get_if<admissions_copy>(&message))
      admitted_.hear(*copy);
  }

  void on_tick() override {
    election_.tick();
    for (const auto server : comm_.members().others(role::server))
      send_heartbeat(server);
  }

  void on_local(input& next) override {
    if (auto* order = std::get_if<admission_order>(&next))
      admitted_.take(std::move(*order));
  }

  void review() override {
    const auto others = comm_.members().live_others(role::server);
    const bool has_heard_all = comm_.has_listened() || std::ssize(others) + 1 == servers_;
    election_.review(has_heard_all && (others.empty() || comm_.self() < others.front()));
    admitted_.review(election_.has_lease(), election_.successors());
    for (const auto voter : election_.take_audience())
      send_heartbeat(voter);
  }

  void on_failure(const std::string& /*reason*/) override { election_.review(false); }

  void send_heartbeat(member to) { comm_.send(to, election_.signed_for(to, {})); }

  registrar_setup setup_;
  int servers_ = add_servers();
  registrar admitted_{setup_, comm_, servers_};
  election election_{comm_, admitted_, setup_.desk, setup_.nodes->listed_trainers(), now()};
};

} // namespace

std::unique_ptr<state_machine> make_lobby(identity own, registrar_setup admission) {
  return std::make_unique<lobby>(own, std::move(admission));
}

} // namespace starling
