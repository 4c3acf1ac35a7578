#pragma once

#include <chrono>
#include <set>
#include <string>

#include <starling/runtime/system/log.hpp>

namespace starling::wire {

/// Warnings that others can cause at will. Each is logged once a minute, and only so many in all,
/// so that a caller that keeps trying can neither fill the disk nor bury the other lines.
class complaints {
public:
  void warn(const std::string& text) {
    const auto now = std::chrono::steady_clock::now();
    if (now - minute_began_ > std::chrono::minutes(1)) {
      minute_began_ = now;
      logged_.clear();
    }
    if (logged_.size() < per_minute_max && logged_.insert(text).second)
      logger().warn("{}{}", text,
                    logged_.size() < per_minute_max ? "" : " (no more of these for a minute)");
  }

private:
  static constexpr size_t per_minute_max = 32;

  std::chrono::steady_clock::time_point minute_began_ = std::chrono::steady_clock::now();
  std::set<std::string> logged_;
};

} // namespace starling::wire
