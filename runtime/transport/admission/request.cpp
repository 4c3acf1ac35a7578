#include <starling/runtime/transport/admission/limits.hpp>
#include <starling/runtime/transport/admission/request.hpp>
#include <starling/runtime/transport/frames/frame_stream.hpp>
#include <starling/runtime/transport/sockets/socket_stream.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling::wire {
namespace {

class call {
public:
  call(file_descriptor socket, const tls_context* tls)
      : socket_(std::move(socket)), frames_(socket_, tls, true) {}

  std::string ask(const std::string& node, const std::string& request) {
    while (!frames_.is_ready())
      wait();
    const auto certified = frames_.identity();
    if (const auto objection = certified ? objection_to_identity(*certified, node) : std::nullopt)
      throw refusal(*objection);
    frames_.write(frame_kind::request, request);
    std::string answer;
    for (auto part = next_part(); !part.empty(); part = next_part()) {
      answer += part;
      if (answer.size() > answer_bytes_max)
        throw std::runtime_error("its answer is too long");
    }
    return answer;
  }

private:
  void wait() const {
    auto awaited = socket_.awaited();
    if (socket_.has_ended())
      throw hang_up();
    if (std::chrono::steady_clock::now() > deadline_)
      throw std::runtime_error("it does not answer");
    poll(&awaited, 1, 100);
  }

  std::string next_part() {
    auto item = frames_.read();
    for (; !item; item = frames_.read())
      wait();
    const auto& [kind, payload] = std::get<handshake_frame>(*item);
    std::string text(payload.begin(), payload.end());
    if (kind != frame_kind::answer)
      throw refusal(config::printable(text));
    return text;
  }

  socket_stream socket_;
  frame_stream frames_;
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::now() + call_limit;
};

} // namespace

std::string ask(file_descriptor socket, const tls_context* tls, const std::string& node,
                const std::string& request) {
  return call(std::move(socket), tls).ask(node, request);
}

} // namespace starling::wire
