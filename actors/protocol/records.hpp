#pragma once

#include <starling/actors/algorithms/staleness/statistics.hpp>
#include <starling/actors/protocol/merged_model.hpp>
#include <starling/actors/protocol/momentum_masks.hpp>
#include <starling/actors/protocol/view.hpp>

// What servers and peers tell their host about training.

namespace starling {

/// The mean oddness of what a worker has sent, from 0 to 1.
struct suspicion {
  double sum = 0;
  int64_t count = 0;

  void add(double oddness) {
    sum += oddness;
    ++count;
  }

  std::optional<double> score() const {
    return count > 0 ? std::optional(sum / static_cast<double>(count)) : std::nullopt;
  }
};

/// What a server has seen of one worker.
struct worker_record {
  int64_t last_seq = 0;
  outcome last_outcome = outcome::accepted;
  int64_t kept_seq = 0;    ///< The last push that is in the model, or waits to be.
  int64_t applied_seq = 0; ///< The last push that is in the model.
  int64_t applied = 0;     ///< Gradients that went into an update.
  std::map<outcome, int64_t> rejected;
  staleness_statistics staleness;
  suspicion suspected; ///< Only under robust aggregation.
  /// The last push that was applied, if pushes are the worker's momentum. That is all the state
  /// that a worker has, so a checkpoint needs no part from it, and a replacement can carry on.
  tensor momentum;
  pending_masks masks;
  bool is_written_off = false; ///< Push `last_seq` has been refused before its arrival.
  duration computing{};        ///< These three are as the worker has told them.
  duration waiting{};
  duration step_time{}; ///< A running mean.

  /// As if its push for this round had never come.
  void recall(int64_t round) {
    last_seq = round - 1;
    kept_seq = applied_seq;
  }

  /// Adds the counts of a worker that is to be forgotten.
  void absorb(const worker_record& other) {
    applied += other.applied;
    for (const auto& [reason, count] : other.rejected)
      rejected[reason] += count;
    staleness.merge(other.staleness);
  }
};

struct push_record {
  int server = 0;
  int worker = 0;
  int64_t seq = 0;
  int64_t staleness = 0;
  outcome result = outcome::accepted;
};

/// One update of a model.
struct update_record {
  int rank = 0;             ///< Of the server or peer.
  int64_t step = 0;         ///< The version that the update made.
  int64_t examples = 0;     ///< In all updates so far.
  double loss = 0;          ///< What its workers reported.
  std::optional<double> lr; ///< None, and no loss, if the model was only taken from other servers.
  uint64_t bytes_up = 0;    ///< So far.
  uint64_t bytes_down = 0;
  std::optional<int64_t> last_step; ///< An estimate, where that depends on who is there.
};

/// All that a server or a peer knows at the end of a run.
struct run_result {
  ending end;
  int rank = 0;          ///< Of that server or peer.
  bool is_spare = false; ///< Another one has ended the run, and has the result.
  bool is_backup = false;
  weights final_model;
  tensor other_tensors; ///< As in a `loop_state`.
  int64_t steps = 0;
  int64_t examples = 0;
  uint64_t bytes_up = 0;
  uint64_t bytes_down = 0;
  std::optional<int64_t> staleness_bound;
  std::map<int, worker_record> records; ///< By rank, as are the next two.
  std::map<int, presence> states;       ///< Of the workers, or of the peers.
  std::map<int, presence> server_states;
  worker_record forgotten; ///< The counts of an open run's workers that have long been gone.
  /// Where servers may lie: the furthest that the model of each was from a merged one, as a share
  /// of its norm.
  std::vector<std::optional<double>> drifts;
  /// By rank: all the reports that a collecting peer has, or else a peer's own.
  std::map<int, peer_report> peers;
  std::optional<merged_model> merged; ///< Those reports, as the host has merged them.

  /// False if the server or peer was not there to report.
  bool is_known() const { return !server_states.empty() || !peers.empty(); }
  /// The counts of all workers together.
  worker_record total() const {
    auto sum = forgotten;
    for (const auto& item : records)
      sum.absorb(item.second);
    return sum;
  }

  bool is_of_few_peers() const { return !peers.empty() && 2 * peers.size() <= states.size(); }
};

} // namespace starling
