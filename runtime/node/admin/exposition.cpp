#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/runtime/node/admin/exposition.hpp>

namespace starling {
namespace {

struct series {
  const char* field;
  std::string_view name;
  const char* help;
};

constexpr std::array of_the_run{
    series{"step", "step", "Where the run is."},
    series{"steps", "final_step", "Where the run ends."},
    series{"seconds", "training_seconds", "Time from the first model to the last update."},
    series{"examples", "examples_total", "Examples that went into updates."},
    series{"lr", "learning_rate", "The rate of the last update."},
    series{"train_loss", "train_loss", "The mean since the last measurement."},
    series{"test_loss", "test_loss", "At the last measurement."},
    series{"test_accuracy", "test_accuracy_ratio", "At the last measurement."}};

constexpr std::array of_each_actor{
    series{"steps", "actor_steps_total", "Updates made, or gradients that went into one."},
    series{"bytes", "actor_sent_bytes_total", "Encoded messages sent."},
    series{"rejected", "actor_rejected_total", "Gradients or models that were not used."},
    series{"staleness", "actor_staleness", "The mean over a worker's gradients."},
    series{"suspicion", "actor_suspicion_ratio", "How odd a worker's gradients are."},
    series{"seconds_computing", "actor_computing_seconds_total", "Time spent on gradients."},
    series{"seconds_waiting", "actor_waiting_seconds_total", "Time between them."},
    series{"last_contact", "actor_silence_seconds", "Time since it was last heard."},
    series{"checkpoint_step", "actor_checkpoint_step", "The step of its last checkpoint."}};

std::string heading_of(std::string_view name, const char* help) {
  return fmt::format("# HELP starling_{0} {1}\n# TYPE starling_{0} {2}\n", name, help,
                     name.ends_with("_total") ? "counter" : "gauge");
}

std::string sample_of(const series& kind, const std::string& labels, const nlohmann::json& from) {
  const auto value = from.value(kind.field, nlohmann::json());
  return value.is_number() && std::isfinite(value.get<double>())
             ? fmt::format("starling_{}{} {}\n", kind.name, labels, value.dump())
             : "";
}

} // namespace

// Labels hold only the names of actors and of states, which are Starling's own.
std::string exposition_of(const nlohmann::json& status) {
  std::string text;
  for (const auto& kind : of_the_run)
    text += heading_of(kind.name, kind.help) + sample_of(kind, "", status);
  const auto& actors = status.at("actors");
  text += heading_of("actor_state", "1 for the state that it is in.");
  for (const auto& [name, row] : actors.items())
    text += fmt::format("starling_actor_state{{actor=\"{}\",state={}}} 1\n", name,
                        row.at("state").dump());
  for (const auto& kind : of_each_actor) {
    text += heading_of(kind.name, kind.help);
    for (const auto& [name, row] : actors.items())
      text += sample_of(kind, fmt::format("{{actor=\"{}\"}}", name), row);
  }
  return text;
}

} // namespace starling
