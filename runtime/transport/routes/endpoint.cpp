#include <utility>

#include <caf/io/middleman.hpp>
#include <caf/send.hpp>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/transport/routes/broker.hpp>

namespace starling::wire {

endpoint::endpoint(caf::actor_system& system, endpoint_settings settings) {
  namespace io = caf::io;
  auto given = std::make_shared<endpoint_settings>(std::move(settings));
  broker_ = system.middleman().spawn_broker([given](io::broker* self) -> caf::behavior {
    const auto state = std::make_shared<broker>(self, std::move(*given));
    return {
        [state](command order) { state->on(order); },
        [state](outgoing& item) { state->on(item); },
        [state](const dial_result& result) { state->on(result); },
        [state](const bypass_news& news) { state->on(news); },
        [state](const stripe_arrival& arrival) { state->on(arrival); },
        [state](const io::new_data_msg& data) { state->on(data); },
        [state](const io::data_transferred_msg& progress) { state->on(progress); },
        [state](const io::new_connection_msg& arrival) { state->on(arrival); },
        [state](const io::connection_closed_msg& closed) { state->on(closed); },
        [](const io::acceptor_closed_msg&) {},
    };
  });
  auto ended = std::make_shared<std::promise<void>>();
  closed_ = ended->get_future();
  broker_->attach_functor([ended] { ended->set_value(); });
}

void endpoint::open() {
  caf::anon_send(broker_, command::open);
}

void endpoint::close() {
  if (!closed_.valid())
    return;
  caf::anon_send(broker_, command::close);
  std::exchange(closed_, {}).wait_for(2 * linger);
}

void endpoint::carry(packet message) {
  // Here, on the sender's thread, so that the I/O thread never waits for a GPU.
  for_each_tensor(message, [](tensor& values) { values = values.shared_on_host(); });
  caf::anon_send(broker_, outgoing{std::move(message)});
}

} // namespace starling::wire
