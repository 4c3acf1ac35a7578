#include <csignal>
#include <list>

#include <httplib.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/runtime/node/admin/exposition.hpp>
#include <starling/runtime/node/admin/metrics_server.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/admission/complaints.hpp>
#include <starling/runtime/transport/sockets/socket_stream.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>

namespace starling {
namespace {

constexpr int poll_milliseconds = 100;
constexpr size_t scrapers_max = 32;
constexpr size_t head_bytes_max = 8192;
constexpr duration scrape_limit = std::chrono::seconds(10);

/// Turns the head of a request into the bytes of the response. cpp-httplib 0.11 limits neither a
/// head's size, nor its time, nor the callers that wait, so it is given no socket.
class http_responder : public httplib::Server {
public:
  explicit http_responder(const status_board& board) {
    set_default_headers({{"Allow", "GET, HEAD"}});
    set_pre_routing_handler(
        [this, &board](const httplib::Request& request, httplib::Response& response) {
          const auto [status, body] = page_for(request, board);
          response.status = status;
          response.set_content(body, "text/plain; version=0.0.4; charset=utf-8");
          return HandlerResponse::Handled;
        });
  }

  std::string respond_to(const std::string& head) {
    is_too_long_ = head.size() > head_bytes_max;
    // Only the request line counts. With `Range` or `Accept-Encoding`, a caller could have the page
    // copied a thousand times, or compressed at great cost.
    const auto request = head.substr(0, head.find("\r\n")) + "\r\n\r\n";
    httplib::detail::BufferStream exchange;
    exchange.write(request.data(), request.size());
    bool has_closed = false;
    process_request(exchange, true, has_closed, nullptr);
    return exchange.get_buffer().substr(request.size());
  }

private:
  std::pair<int, std::string> page_for(const httplib::Request& request,
                                       const status_board& board) const {
    if (is_too_long_)
      return {431, fmt::format("the limit is {} bytes\n", head_bytes_max)};
    if (request.method != "GET" && request.method != "HEAD")
      return {405, "this port is read-only\n"};
    if (request.path == "/metrics")
      return {200, exposition_of(board.status())};
    if (request.path != "/healthz")
      return {404, "there are /metrics and /healthz\n"};
    if (!board.is_alive())
      return {503, "silent\n"};
    return {200, "ok\n"};
  }

  bool is_too_long_ = false;
};

/// cpp-httplib's constructor makes the process ignore SIGPIPE, which is the application's choice.
std::unique_ptr<http_responder> make_responder(const status_board& board) {
  struct sigaction before{};
  sigaction(SIGPIPE, nullptr, &before);
  auto responder = std::make_unique<http_responder>(board);
  sigaction(SIGPIPE, &before, nullptr);
  return responder;
}

/// One request, and its answer.
class scraper {
public:
  explicit scraper(file_descriptor socket) : socket_(std::move(socket)) {}

  pollfd awaited() const { return socket_.awaited(); }

  /// Reads and writes what it can without waiting. Returns whether to close the connection.
  bool advance(http_responder& responder) {
    std::array<char, head_bytes_max> block{};
    head_.append(block.data(), socket_.read(block));
    if (!is_answered_ && (head_.find("\r\n\r\n") != head_.npos || head_.size() > head_bytes_max)) {
      socket_.write(responder.respond_to(head_), {});
      is_answered_ = true;
    }
    if (is_answered_)
      socket_.finish(); // To close with a request unread could destroy the answer.
    return socket_.has_ended() || head_.size() > 16 * head_bytes_max ||
           std::chrono::steady_clock::now() > deadline_;
  }

private:
  wire::socket_stream socket_;
  std::chrono::steady_clock::time_point deadline_ = std::chrono::steady_clock::now() + scrape_limit;
  std::string head_;
  bool is_answered_ = false;
};

void serve(const std::vector<file_descriptor>& listeners, http_responder& responder,
           const std::stop_token& stopped) {
  std::list<scraper> scrapers;
  wire::complaints complaints;
  while (!stopped.stop_requested()) {
    while (scrapers.size() > scrapers_max ||
           (!scrapers.empty() && !has_free_descriptors(descriptors_reserved)))
      scrapers.pop_front();
    // A caller who cannot be accepted would end each poll at once.
    if (scrapers.empty() && !has_free_descriptors(descriptors_reserved + 1)) {
      complaints.warn("cannot serve the metrics: " + descriptor_advice());
      std::this_thread::sleep_for(std::chrono::milliseconds(poll_milliseconds));
      continue;
    }
    std::vector<pollfd> watched;
    watched.reserve(listeners.size() + scrapers.size());
    for (const auto& listener : listeners)
      watched.push_back({.fd = listener.get(), .events = POLLIN});
    for (const auto& next : scrapers)
      watched.push_back(next.awaited());
    poll(watched.data(), watched.size(), poll_milliseconds);
    for (const auto& listener : listeners)
      if (auto socket = wire::accept_from(listener); socket.is_open())
        scrapers.emplace_back(std::move(socket));
    scrapers.remove_if([&](scraper& next) { return next.advance(responder); });
  }
}

} // namespace

metrics_server::metrics_server(std::vector<file_descriptor> listeners, const status_board& board)
    : thread_(start_thread<std::jthread>(
          [sockets = std::move(listeners), responder = make_responder(board)](
              const std::stop_token& stopped) { serve(sockets, *responder, stopped); })) {}

std::vector<file_descriptor> open_metrics_port(const plan& run) {
  try {
    return wire::listen_on(run.cluster.metrics_at.value());
  } catch (const std::runtime_error& failure) {
    throw std::runtime_error(run.file.error_at("metrics.listen", failure.what()).what());
  }
}

std::unique_ptr<metrics_server> serve_metrics(const plan& run, const status_board& board,
                                              bool others_may_serve) {
  if (!run.cluster.metrics_at)
    return nullptr;
  try {
    auto server = std::make_unique<metrics_server>(open_metrics_port(run), board);
    logger().info("metrics are at http://{}/metrics", to_string(*run.cluster.metrics_at));
    return server;
  } catch (const std::runtime_error& failure) {
    if (!others_may_serve)
      throw;
    logger().warn("this node serves no metrics: {}", failure.what());
    return nullptr;
  }
}

} // namespace starling
