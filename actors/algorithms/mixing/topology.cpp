#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/actors/algorithms/mixing/topology.hpp>

namespace starling::gossip {
namespace {

/// How many hops each rank is from rank 0, or −1.
template <class Next>
std::vector<int> hops_from_first(int size, Next next) {
  std::vector<int> hops(static_cast<size_t>(size), -1);
  std::vector<int> found{0};
  hops[0] = 0;
  for (size_t done = 0; done < found.size(); ++done) {
    for (const int other : next(found[done])) {
      if (hops[other] >= 0)
        continue;
      hops[other] = hops[found[done]] + 1;
      found.push_back(other);
    }
  }
  return hops;
}

std::vector<int> peers_of(const std::vector<edge>& edges) {
  std::vector<int> peers(edges.size());
  std::ranges::transform(edges, peers.begin(), &edge::peer);
  return peers;
}

/// The graphs of Assran et al., ICML 2019, and the two static ones that are offsets too.
std::vector<int> offsets_of(const std::string& name, int size, int slots) {
  std::vector<int> offsets;
  const auto both_ways = [&](int offset) { offsets.insert(offsets.end(), {offset, -offset}); };
  if (name == "ring")
    both_ways(1);
  for (int power = 1; name == "exponential" && power < size; power *= slots + 1)
    for (int multiple = 1; multiple <= slots; ++multiple)
      offsets.push_back(multiple * power);
  for (int power = 1; power < size; power *= 2) {
    if (name == "static_exponential")
      offsets.push_back(power);
    if (name == "two_way_exponential" || name == "bipartite_exponential")
      both_ways(name == "bipartite_exponential" && power > 1 ? power + 1 : power);
  }
  for (int offset = 1; offset < size; ++offset) {
    if (name == "complete")
      offsets.push_back(offset);
    if (name.ends_with("linear") && offset % 2 == 1)
      both_ways(offset);
  }
  return offsets;
}

} // namespace

topology topology::read(const config::section& keys, int peers, const std::string& usual) {
  std::vector<config::choice<std::string>> choices;
  for (const std::string name : {"exponential", "ring", "two_way_exponential",
                                 "bipartite_exponential", "linear", "bipartite_linear"})
    choices.push_back({name, name, {"peers_per_step"}});
  for (const std::string name : {"static_exponential", "complete", "torus"})
    choices.push_back({name, name});
  choices.push_back({"edges", "edges", {"edges", "directed"}});
  std::swap(choices.front(),
            *std::ranges::find(choices, usual, &config::choice<std::string>::name));

  topology graph;
  graph.name_ = keys.choose("topology", choices);
  graph.size_ = peers;
  graph.is_bipartite_ = graph.name_.starts_with("bipartite");
  if (graph.is_bipartite_ && peers > 1 && peers % 2 == 1)
    keys.refuse("topology", fmt::format("needs an even number of peers, not {}; add one, or use "
                                        R"("two_way_exponential")",
                                        peers));
  if (graph.name_ == "torus" || graph.name_ == "edges")
    graph.read_edges(keys);
  else
    graph.read_offsets(keys);
  return graph;
}

void topology::read_offsets(const config::section& keys) {
  const bool is_static = name_ == "static_exponential" || name_ == "complete";
  if (!is_static)
    slots_ = static_cast<int>(
        keys.get("peers_per_step", config::whole{.min = 1, .max = 1024}, name_ == "ring" ? 2 : 1));
  if (size_ > 1)
    offsets_ = offsets_of(name_, size_, slots_);
  if (size_ > 1 && slots_ > std::ssize(offsets_))
    keys.refuse("peers_per_step", fmt::format("{} offers each of {} peers only {}; lower it", name_,
                                              size_, offsets_.size()));
  slots_ = std::min(is_static ? size_ : slots_, static_cast<int>(offsets_.size()));
  if (name_ == "ring") // It never rotates.
    offsets_.resize(static_cast<size_t>(slots_));
  // Where all have as many neighbours, Metropolis weights are the uniform ones.
  if (reads_metropolis(keys, false) && size_ == 2)
    offsets_.resize(static_cast<size_t>(slots_ = 1));
}

void topology::read_edges(const config::section& keys) {
  out_.resize(static_cast<size_t>(size_));
  in_.resize(out_.size());
  const bool is_directed = name_ == "edges" && keys.get("directed", config::boolean{}, false);
  if (name_ == "torus")
    connect_as_torus();
  else
    connect_as_listed(keys, is_directed);
  const bool is_metropolis = reads_metropolis(keys, name_ == "edges" && !is_directed);
  for (int from = 0; from < size_; ++from) {
    for (auto& [to, weight] : out_[from]) {
      const size_t degree = std::max(out_[from].size(), is_metropolis ? out_[to].size() : 0);
      weight = 1 / static_cast<double>(1 + degree);
      in_[to].push_back({from, weight});
    }
  }
  for (const auto* side : {&out_, &in_}) {
    const auto hops = hops_from_first(size_, [&](int rank) { return peers_of((*side)[rank]); });
    if (const auto apart = std::ranges::find(hops, -1) - hops.begin(); apart < size_)
      keys.refuse("edges", fmt::format("the graph is not connected: no path leads from peer-{} to "
                                       "peer-{}; add an edge",
                                       side == &out_ ? 0 : apart, side == &out_ ? apart : 0));
  }
}

bool topology::connect(int from, int to) {
  if (from == to || ever_sends(from, to))
    return false;
  out_[from].push_back({to});
  return true;
}

void topology::connect_as_torus() {
  int rows = static_cast<int>(std::sqrt(size_));
  while (size_ % rows != 0)
    --rows;
  const int columns = size_ / rows;
  for (int rank = 0; rank < size_; ++rank) {
    const int row_start = rank - rank % columns;
    for (const int way : {1, size_ - 1}) {
      connect(rank, row_start + (rank + way) % columns);
      connect(rank, (rank + way * columns) % size_);
    }
  }
}

void topology::connect_as_listed(const config::section& keys, bool is_directed) {
  const config::list_of<config::list_of<config::whole>> pairs{
      .item = {.item = {.max = INT32_MAX}, .size_max = 2}, .size_max = 100'000};
  if (!keys.has("edges") && size_ > 1)
    keys.refuse("edges", "is missing; list pairs of ranks, such as [[0, 1], [1, 2]]");
  for (const auto& ends : keys.get("edges", pairs, {})) {
    const auto from = static_cast<int>(ends.empty() ? 0 : ends.front());
    const auto to = static_cast<int>(ends.empty() ? 0 : ends.back());
    if (std::max(from, to) >= size_)
      keys.refuse("edges", fmt::format("there is no peer {}; use ranks from 0 to {}",
                                       std::max(from, to), size_ - 1));
    else if (!connect(from, to) || (!is_directed && !connect(to, from)))
      keys.refuse("edges", fmt::format("[{}] {}; remove it", fmt::join(ends, ", "),
                                       from == to ? "does not join two peers" : "is there twice"));
  }
}

bool topology::reads_metropolis(const config::section& keys, bool is_usual) const {
  const bool is_chosen = keys.get("mixing", config::one_of{{"uniform", "metropolis"}},
                                  is_usual ? "metropolis" : "uniform") == "metropolis";
  if (is_chosen && !is_two_way())
    keys.refuse("mixing", R"(needs a static graph with every edge both ways, such as "torus"; )"
                          R"(use "uniform")");
  return is_chosen;
}

int topology::offset_at(int64_t step, int slot) const {
  const auto count = std::ssize(offsets_);
  return (offsets_[(step % count * slots_ + slot) % count] % size_ + size_) % size_;
}

int64_t topology::period() const {
  return offsets_.empty() ? 1 : std::ssize(offsets_) / std::gcd(std::ssize(offsets_), slots_);
}

std::vector<edge> topology::out(int rank, int64_t step) const {
  auto edges = out_.empty() ? std::vector<edge>() : out_.at(rank);
  for (int slot = 0; slot < slots_; ++slot)
    edges.push_back({(rank + offset_at(step, slot)) % size_, 1.0 / (slots_ + 1)});
  return edges;
}

std::vector<edge> topology::in(int rank, int64_t step) const {
  auto edges = in_.empty() ? std::vector<edge>() : in_.at(rank);
  for (int slot = 0; slot < slots_; ++slot)
    if (const int offset = offset_at(step, slot); offset != 0)
      edges.push_back({(rank + size_ - offset) % size_, 1.0 / (slots_ + 1)});
  return edges;
}

std::vector<int> topology::neighbours(int rank) const {
  std::set<int> all;
  for (int64_t step = 0; step < period(); ++step)
    for (const auto& edges : {out(rank, step), in(rank, step)})
      for (const auto& next : edges)
        all.insert(next.peer);
  all.erase(rank);
  return {all.begin(), all.end()};
}

bool topology::ever_sends(int from, int to) const {
  if (!out_.empty())
    return std::ranges::count(out_.at(from), to, &edge::peer) > 0;
  return std::ranges::any_of(offsets_,
                             [&](int offset) { return (from + offset - to) % size_ == 0; });
}

bool topology::is_two_way() const {
  for (int rank = 0; rank < (is_circulant() ? 1 : size_); ++rank)
    for (const auto& next : out(rank, 0))
      if (!ever_sends(next.peer, rank))
        return false;
  return period() == 1;
}

bool topology::is_symmetric() const {
  for (int rank = 0; rank < std::ssize(out_); ++rank)
    for (const auto& [from, weight] : in_[rank])
      if (const auto back = std::ranges::find(out_[rank], from, &edge::peer);
          back != out_[rank].end() && back->weight != weight)
        return false;
  return is_two_way();
}

bool topology::is_balanced() const {
  const auto total = [](const std::vector<edge>& edges) {
    return std::transform_reduce(edges.begin(), edges.end(), 0.0, std::plus{},
                                 [](const edge& next) { return next.weight; });
  };
  return std::ranges::equal(out_, in_, [&](const auto& given, const auto& taken) {
    return std::abs(total(given) - total(taken)) < 1e-9;
  });
}

int topology::diameter_bound() const {
  const auto around_first = neighbours(0);
  const int furthest = std::ranges::max(hops_from_first(size_, [&](int rank) {
    auto others = is_circulant() ? around_first : neighbours(rank);
    for (int& other : others)
      other = (other + (is_circulant() ? rank : 0)) % size_;
    return others;
  }));
  return is_circulant() ? furthest : 2 * furthest;
}

} // namespace starling::gossip
