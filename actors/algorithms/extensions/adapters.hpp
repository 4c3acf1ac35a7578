#pragma once

#include <starling/actors/algorithms/aggregation/stage.hpp>
#include <starling/actors/algorithms/codecs/codec.hpp>
#include <starling/actors/algorithms/staleness/rule.hpp>
#include <starling/config/registered.hpp>

// What an application has registered, behind the interfaces of what is built in. A result of the
// wrong size throws `std::runtime_error`, which ends the actor with that reason.

namespace starling {

std::shared_ptr<const robust::rule> adapted(config::chosen<custom_rule> rule);
rule_factory adapted(config::chosen<custom_staleness_rule> rule);
shared_codec adapted(config::chosen<custom_codec> coder, size_t size);

tensor forge_with(const config::chosen<custom_attack>& attack, const tensor& own,
                  std::span<const tensor> honest, int faulty, uint64_t seed);

} // namespace starling
