#pragma once

#include <starling/actors/worker/server_session.hpp>

namespace starling {

/// Works for one trusted server: the only one, or the primary of the highest epoch.
class primary_session : public server_session {
public:
  using server_session::server_session;

  void hear(packet message) override;
  void tick() override;
  std::optional<job> next_job() override;
  bool is_computing() const override { return session_.preparing.has_value(); }
  void submit(push result) override;

private:
  /// With one incarnation of a server, in one epoch.
  struct session {
    uint64_t incarnation = 0; ///< 0 until the server is first heard.
    int64_t newest_seq = 0;   ///< Of the models received.
    bool has_computed = false;
    std::optional<model> unused;   ///< The newest model, until the trainer is free for it.
    std::optional<push> preparing; ///< The numbers of the push that the trainer is computing.
    std::optional<push> in_flight; ///< Kept until its verdict, in case it must be sent again.
    model_copy held;
    receipt known;
    uint64_t known_at =
        0;               ///< The server's count of bytes when it said that, which orders its news.
    int64_t version = 0; ///< Of the last job.
  };

  bool is_from_primary(const envelope& head) const;
  void follow(const envelope& head);
  void take(model message);
  void take(const verdict& message);
  void note_kept(const envelope& head, int64_t kept_seq);
  void ask(bool lacks_model);
  void watch_server();

  member server_ = member::server(0);
  session session_;
  uint64_t replaced_incarnation_ = 0;
  bool is_server_lost_ = false;
  int64_t idle_ticks_ = 0;
  int64_t silent_ticks_ = 0;
};

} // namespace starling
