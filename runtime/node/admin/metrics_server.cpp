#include <list>
#include <sstream>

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

struct page {
  const char* status;
  std::string body;
};

page page_at(const std::string& method, std::string_view path, const status_board& board) {
  if (method != "GET" && method != "HEAD")
    return {"405 Method Not Allowed", "this port is read-only\n"};
  if (path == "/metrics")
    return {"200 OK", exposition_of(board.status())};
  if (path != "/healthz")
    return {"404 Not Found", "there are /metrics and /healthz\n"};
  return board.is_alive() ? page{"200 OK", "ok\n"} : page{"503 Service Unavailable", "silent\n"};
}

std::string response_to(const std::string& head, const status_board& board) {
  std::string method;
  std::string target;
  std::istringstream(head) >> method >> target;
  const auto [status, body] = head.size() > head_bytes_max
                                  ? page{"431 Request Header Fields Too Large",
                                         fmt::format("the limit is {} bytes\n", head_bytes_max)}
                                  : page_at(method, target.substr(0, target.find('?')), board);
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: "
      "{}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
      status, body.size(), method == "HEAD" ? "" : body);
}

/// One request, and its answer.
class scraper {
public:
  explicit scraper(file_descriptor socket) : socket_(std::move(socket)) {}

  pollfd awaited() const { return socket_.awaited(); }

  /// Returns whether it is done with.
  bool attend(const status_board& board) {
    std::array<char, head_bytes_max> block{};
    head_.append(block.data(), socket_.read(block));
    if (!is_answered_ && (head_.find("\r\n\r\n") != head_.npos || head_.size() > head_bytes_max)) {
      socket_.write(response_to(head_, board), {});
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

void serve(const std::vector<file_descriptor>& doors, const status_board& board,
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
    watched.reserve(doors.size() + scrapers.size());
    for (const auto& door : doors)
      watched.push_back({.fd = door.get(), .events = POLLIN});
    for (const auto& next : scrapers)
      watched.push_back(next.awaited());
    poll(watched.data(), watched.size(), poll_milliseconds);
    for (const auto& door : doors)
      if (auto socket = wire::accept_from(door); socket.is_open())
        scrapers.emplace_back(std::move(socket));
    scrapers.remove_if([&](scraper& next) { return next.attend(board); });
  }
}

} // namespace

metrics_server::metrics_server(std::vector<file_descriptor> listeners, const status_board& board)
    : thread_(start_thread<std::jthread>(
          [doors = std::move(listeners), &board](const std::stop_token& stopped) {
            serve(doors, board, stopped);
          })) {}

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
