starling_layer(actors
  admission/quorum.cpp admission/registry.cpp admission/sampler.cpp admission/statistics.cpp
  aggregation/defence.cpp aggregation/rows.cpp
  aggregation/aggregator.cpp aggregation/center_rules.cpp aggregation/geometry.cpp
  aggregation/krum_rules.cpp aggregation/pre_aggregators.cpp aggregation/random_draws.cpp
  aggregation/registry.cpp aggregation/spread.cpp aggregation/spread_rules.cpp
  compression/codec.cpp compression/compression.cpp compression/download.cpp compression/masks.cpp
  compression/payload.cpp compression/soundness.cpp
  contribution/contributor.cpp contribution/gradient_filter.cpp contribution/ledger.cpp
  contribution/local_steps.cpp
  contact/median_contact.cpp contact/primary_contact.cpp
  extensions/adapters.cpp extensions/registration.cpp
  faults/active_faults.cpp faults/attack.cpp faults/fault.cpp faults/fault_schedule.cpp
  faults/gate.cpp faults/liar.cpp faults/member_set.cpp faults/tolerance.cpp
  gossip/all_to_all.cpp gossip/channel.cpp gossip/collection.cpp gossip/lockstep.cpp gossip/mixing.cpp
  gossip/neighbourhood.cpp gossip/pairwise.cpp gossip/peer.cpp gossip/peer_core.cpp
  gossip/peer_model.cpp gossip/seeding.cpp gossip/settings.cpp gossip/spectral_gap.cpp
  gossip/survey.cpp gossip/topology.cpp gossip/verdict.cpp
  handover/parcels.cpp handover/peer_handover.cpp handover/server_handover.cpp
  handover/worker_handover.cpp
  liveness/roster.cpp
  optimizer/optimizer.cpp optimizer/recipe.cpp optimizer/schedule.cpp optimizer/selection.cpp
  replication/failover.cpp replication/median_replication.cpp replication/replication.cpp
  dispatcher.cpp interfaces.cpp link.cpp message_queue.cpp messages.cpp
  pipeline.cpp pipeline_state.cpp serialization.cpp server.cpp server_core.cpp virtual_system.cpp
  worker.cpp)
target_link_libraries(starling_actors PUBLIC Starling::kernels Starling::config CAF::core)
starling_join_by_folder(starling_actors)
