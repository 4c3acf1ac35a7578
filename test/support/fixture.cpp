#include <starling/test/support/fixture.hpp>

namespace starling::test {

settings::settings(int workers, const std::vector<std::string>& assignments) {
  config::document file("run.steps = 1000000\n[staleness]\n[[node]]\nname = 'all'\nservers = 1",
                        "test.toml");
  file.set("node.0.workers=" + std::to_string(workers));
  for (const auto& assignment : assignments)
    file.set(assignment);
  cluster = config::read_cluster(file);
  training = training_settings::read(file, cluster);
  training.steps = cluster.run.steps.value_or(1);
  gossip = gossip::settings::read(file, cluster, training.aggregation.faulty());
  file.check();
}

std::string recorder::take_events() {
  std::string text;
  for (const auto& news : std::exchange(events, {}))
    text += (text.empty() ? "" : ", ") + name_of(news) + " " + to_string(news.subject);
  return text;
}

} // namespace starling::test
