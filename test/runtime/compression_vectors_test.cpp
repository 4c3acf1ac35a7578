// The reference vectors of compression, through the classes that a run uses. They speak of n times
// a gradient where Starling keeps the mean, so states and payloads are scaled before a comparison.

#include <cstring>

#include <starling/actors/algorithms/optimizers/selection.hpp>
#include <starling/actors/protocol/momentum_masks.hpp>
#include <starling/actors/worker/contributor.hpp>
#include <starling/runtime/node/workload/shards.hpp>
#include <starling/runtime/node/workload/splits.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/vectors.hpp>

namespace starling::test::compression_vectors_tests {
namespace {

using kernels::number_type;
using nlohmann::json;
using strings = std::vector<std::string>;

/// A table is given row by row.
tensor tensor_in(const json& list) {
  floats flat;
  for (const auto& row : list.empty() || list[0].is_array() ? list : json::array({list}))
    std::ranges::copy(floats_of(row), back_inserter(flat));
  return tensor_of(flat);
}

/// An empty tensor stands for zeros.
void require_vector(const json& item, const tensor& actual, const json& expected, float n = 1) {
  const auto wanted = values_of(tensor_in(expected));
  require_near(actual.empty() ? floats(wanted.size()) : values_of(kernels::scaled(n, actual)),
               wanted, item["atol"], item["rtol"]);
}

std::vector<kernels::sketch_cell> cells_in(const json& input) {
  std::vector<kernels::sketch_cell> cells;
  for (size_t row = 0; row < input.value("buckets", json::array()).size(); ++row)
    for (size_t index = 0; index < input["buckets"][row].size(); ++index)
      cells.push_back({input["buckets"][row][index], input["signs"][row][index] < 0});
  return cells;
}

/// Four workers, of which two make a round, with the case's parameters under Starling's keys.
settings settings_for(const json& item, strings assignments = {}) {
  const std::map<std::string, std::string> keys{{"k", "compression.k"},
                                                {"num_rows", "compression.rows"},
                                                {"num_cols", "compression.columns"},
                                                {"local_momentum", "worker.momentum"},
                                                {"max_grad_norm", "worker.clip"},
                                                {"virtual_momentum", "optimizer.momentum"},
                                                {"weight_decay", "optimizer.weight_decay"}};
  const auto& params = item["params"];
  for (const auto& [name, key] : keys)
    if (params.contains(name))
      assignments.push_back(key + "=" + params[name].dump());
  const auto mode = params.value("mode", "local_topk");
  if (mode != "uncompressed" && mode != "fedavg")
    assignments.push_back("compression.kind=" + mode);
  if (mode == "local_topk" && params.value("error_type", "") == "none")
    assignments.emplace_back("compression.error_feedback=false");
  assignments.insert(assignments.end(), {"protocol.kind=sync", "aggregation.quorum=2"});
  settings given(4, assignments);
  given.training.compressed.given_cells = cells_in(item["input"]);
  return given;
}

tensor sent_by(const gradient_filter& filter, const tensor& payload) {
  return filter.codecs().upload->decode(payload, {}).to_dense({});
}

void check_topk(const json& item) {
  const auto x = tensor_in(item["input"]["x"]);
  const auto codec = make_top_k_codec(x.size(), item["params"]["k"], {});
  const auto y = codec->decode(codec->encode(x), {});
  REQUIRE((y.result == outcome::non_finite) == item["expected"].value("refused", false));
  if (y.sparse)
    require_vector(item, y.to_dense({}), item["expected"]["y"]);
}

void check_sketch(const json& item) {
  const auto x = tensor_in(item["input"]["x"]);
  const auto& expected = item["expected"];
  const kernels::sketch_shape shape{x.size(), item["params"]["num_rows"],
                                    item["params"]["num_cols"], 0, cells_in(item["input"])};
  const auto table = kernels::sketch(x, shape);
  const auto estimates = kernels::estimates(table, shape);
  require_vector(item, table, expected["table"]);
  require_vector(item, estimates, expected["estimates"]);
  CHECK(is_near(kernels::norm_estimate(table, shape), expected["norm_estimate"]));
  require_vector(item,
                 kernels::to_dense(kernels::top_k(estimates, item["params"]["k"]).value(), {}),
                 expected["unsketched"]);
}

void check_sketch_hash(const json& item) {
  const auto& params = item["params"];
  const kernels::sketch_shape shape{.rows = params["num_rows"],
                                    .columns = params["num_cols"],
                                    .seed = std::stoull(params["sketch_seed"].get<std::string>())};
  const auto expected = cells_in(item["expected"]);
  auto next = expected.begin();
  for (int row = 0; row < shape.rows; ++row) {
    for (const uint64_t index : item["input"]["indices"]) {
      const auto cell = kernels::cell_of(shape, row, index);
      CHECK(std::pair(cell.column, cell.is_negated) == std::pair(next->column, next->is_negated));
      ++next;
    }
  }
}

/// With a verdict, the state is that after it.
void check_worker(const json& item) {
  const auto given = settings_for(item);
  const auto& rounds = item["input"]["rounds"];
  const gradient_filter filter(given.cluster.worker, given.training.compressed,
                               rounds[0]["gradient"].size());
  ledger book;
  for (int64_t seq = 1; seq <= std::ssize(rounds); ++seq) {
    const auto& round = rounds[seq - 1];
    const auto& expected = item["expected"]["rounds"][seq - 1];
    const auto n = round.value("n", 1.0F);
    const auto [payload, after] = filter.apply(
        book.settled().filter,
        {tensor_in(round["gradient"]), tensor_in(item["input"].value("weights", json::array())),
         static_cast<int64_t>(n)});
    book.record({.filter = after, .kept_seq = seq}, payload);
    const auto fate = round.value("verdict", "applied");
    book.settle({seq + 1, fate == "applied" ? seq : book.settled().kept_seq, fate == "rejected"},
                filter);
    require_vector(item, sent_by(filter, payload), expected["sent"], n);
    if (expected.contains("velocity"))
      require_vector(item, book.settled().filter.momentum, expected["velocity"], n);
    if (expected.contains("error"))
      require_vector(item, book.settled().filter.residual, expected["error"], n);
  }
}

void check_server_step(const json& item) {
  const auto given = settings_for(item);
  const auto zeros = tensor::zeros(item["expected"]["rounds"][0]["update"].size());
  const compression codecs(given.training.compressed, zeros.size());
  auto stepper = make_optimizer(given.cluster.optimizer);
  if (given.cluster.compression.selects_at_server())
    stepper = make_selecting_optimizer(std::move(stepper), codecs);
  const kernels::segment whole{.size = zeros.size()};
  for (size_t index = 0; const auto& round : item["input"]["rounds"]) {
    const auto& expected = item["expected"]["rounds"][index++];
    // In FedAvg the rate is that of the local steps.
    const double lr = item["params"]["mode"] == "fedavg" ? 1.0 : round["lr"].get<double>();
    require_vector(item,
                   stepper->step({zeros, tensor_in(round["gradient"]), {&whole, 1}, lr}).value(),
                   expected["update"], -1);
    saved_state state;
    stepper->save(state);
    require_vector(item, state.any("sgd.velocity"), expected["velocity"]);
    if (expected.contains("error"))
      require_vector(item, state.any("selection.error"), expected["error"]);
  }
}

/// A worker whose gradient at w is w less the mean of its examples.
struct client {
  client(const settings& given, const tensor& start)
      : setup{.own = {.incarnation = 1},
              .host = seen,
              .sizes = {.parameters = start.size()},
              .filter = given.cluster.worker,
              .compressed = given.training.compressed},
        fetched(start) {}

  push answer(const pipeline& server, int rank, const json& examples) {
    const auto& record = server.records().at(rank);
    model offer;
    record.masks.attach_to(offer);
    fetched = server.model().parameters;
    work.begin({.known = {server.round(), record.kept_seq},
                .version = server.version(),
                .values = server.model(),
                .mask = agreed_mask({&offer, 1}, 0, fetched.size(), 0)},
               0);
    std::vector<kernels::term> terms{{1, fetched}};
    for (const auto& example : examples)
      terms.push_back({-1 / static_cast<float>(examples.size()), tensor_in(example)});
    auto message = work.take({.gradient = kernels::weighted_sum(terms),
                              .examples = std::ssize(examples),
                              .id = seen->assignments.back().id},
                             0)
                       .value();
    message.head.from = member::worker(rank);
    message.seq = server.round();
    message.version = server.version();
    return message;
  }

  std::shared_ptr<recorder> seen = std::make_shared<recorder>();
  worker_setup setup;
  contributor work{setup, *seen};
  tensor fetched;
};

// The rate differs from round to round, so each has a server of its own, restored from the last.
void check_rounds(const json& item) {
  const auto start = tensor_in(item["input"]["weights"]);
  std::map<int, client> clients;
  auto state = pipeline(settings_for(item).training, {start}).save();
  for (size_t index = 0; const auto& round : item["input"]["rounds"]) {
    const auto& expected = item["expected"]["rounds"][index++];
    const auto given = settings_for(item, {"optimizer.lr=" + round["lr"].dump()});
    pipeline server(given.training, {start});
    server.restore(state);
    for (size_t place = 0; const auto& member : round["clients"]) {
      auto& worker = clients.try_emplace(member["id"], given, start).first->second;
      const auto news = kernels::changes(worker.fetched, server.model().parameters, start.size());
      CHECK(4 * news.value().values.size() == expected["download_bytes"][place]);
      const auto message = worker.answer(server, member["id"], member["examples"]);
      const auto sent = server.codecs().upload->decode(message.gradient, {});
      CHECK(4 * (sent.sparse ? sent.sparse->values.size() : sent.dense.size()) ==
            expected["upload_bytes"][place++]);
      REQUIRE(server.judge(message, 4) == outcome::accepted);
    }
    REQUIRE(server.advance(4));
    require_vector(item, server.model().parameters, expected["weights"]);
    state = server.save();
  }
}

void check_topk_download(const json& item) {
  const settings given(
      1, {"compression.download=topk", "compression.k=" + item["params"]["k"].dump()});
  model_copy at_worker{100, tensor_in(item["input"]["client_weights"])};
  auto at_server = at_worker;
  const compression codecs(given.training.compressed, at_worker.parameters.size());
  change_maker maker(codecs.download);
  for (size_t index = 0; const auto& target : item["input"]["server_weights"]) {
    model message{.values = {tensor_in(target)}};
    at_server = maker.shrink(message, at_server);
    REQUIRE(at_worker.follow(message, codecs, target.size()));
    require_vector(item, at_worker.parameters, item["expected"]["client_weights"][index++]);
    CHECK(values_of(at_server.parameters) == values_of(at_worker.parameters));
  }
}

void check_split(const json& item) {
  dataset data;
  for (const size_t size : item["input"]["class_sizes"])
    data.train.targets.insert(data.train.targets.end(), size, static_cast<float>(data.classes++));
  const int workers = item["params"]["num_clients"];
  shards dealer(data.train.size(), workers, data.train.size(), 1);
  if (item["params"]["split"] == "one_class") {
    auto split = class_split(data, workers);
    REQUIRE(!split == item["expected"].value("refused", false));
    if (!split)
      return;
    dealer.fix(std::move(*split));
  }
  for (int rank = 0; rank < workers; ++rank) {
    const auto rows = dealer.batch(rank, 0);
    CHECK(rows.size() == item["expected"]["client_sizes"][rank]);
    for (const int64_t row : item["expected"].contains("client_classes") ? rows : decltype(rows)())
      CHECK(data.train.targets[row] == item["expected"]["client_classes"][rank]);
  }
}

// The case keeps a short last batch, so that counts as a turn here.
void check_sample(const json& item) {
  const int64_t batch = item["params"]["local_batch_size"];
  const std::vector<std::vector<int>> order = item["input"]["order"];
  std::vector<int64_t> turns(order.size());
  std::ranges::transform(order, turns.begin(),
                         [&](const auto& own) { return (std::ssize(own) + batch - 1) / batch; });
  epoch_book book(turns);
  for (size_t round = 0; const auto& picks : item["input"]["picks"]) {
    CHECK(json(book.eligible()) == item["expected"]["eligible"][round]);
    std::vector<int> rows;
    for (const int worker : picks) {
      const auto rest = std::span(order[worker]).subspan((book.take_turn(worker) - 1) * batch);
      std::copy_n(rest.begin(), std::min(batch, std::ssize(rest)), back_inserter(rows));
    }
    CHECK(json(rows) == item["expected"]["batches"][round++]);
  }
}

template <class T>
std::vector<T> read_at(const tensor& bytes, size_t offset, size_t count) {
  std::vector<T> values(count);
  std::memcpy(values.data(), bytes.data<char>() + offset, count * sizeof(T));
  return values;
}

kernels::packing form_in(const json& item) {
  using enum number_type;
  const std::map<std::string, number_type> types{
      {"float32", float32}, {"bf16", bf16}, {"fp16", fp16}, {"int8", int8}, {"sign", sign}};
  return {types.at(item["params"]["type"])};
}

void check_cast(const json& item) {
  const auto form = form_in(item);
  const auto x = tensor_in(item["input"]["x"]);
  const auto bytes = encode_dense(x, form);
  CHECK(json(read_at<uint16_t>(bytes, 2, x.size())) == item["expected"]["bits"]);
  require_vector(item, decode_dense(bytes, x.size(), form, {}).dense, item["expected"]["y"]);
  for (size_t index = 0; const float value : floats_of(item["input"]["out_of_range"]))
    CHECK(encode_dense(tensor_of({value}), form).empty() == item["expected"]["refused"][index++]);
}

void check_int8(const json& item) {
  const kernels::packing form{number_type::int8, item["params"]["block_size"]};
  const auto x = tensor_in(item["input"]["x"]);
  const auto bytes = encode_dense(x, form);
  const size_t blocks = item["expected"]["scales"].size();
  require_vector(item, tensor_of(read_at<float>(bytes, 2, blocks)), item["expected"]["scales"]);
  CHECK(json(read_at<int8_t>(bytes, 2 + 4 * blocks, x.size())) == item["expected"]["q"]);
  require_vector(item, decode_dense(bytes, x.size(), form, {}).dense, item["expected"]["y"]);
}

void check_scaled_sign(const json& item) {
  const auto& gradients = item["input"]["gradients"];
  const gradient_filter filter({}, settings(1, {"compression.kind=sign"}).training.compressed,
                               gradients[0].size());
  carry state;
  for (size_t index = 0; const auto& expected : item["expected"]["rounds"]) {
    const auto [payload, after] = filter.apply(state, {tensor_in(gradients[index++])});
    state = after;
    require_vector(item, sent_by(filter, payload), expected["sent"]);
    require_vector(item, state.residual, expected["error"]);
  }
}

void check_diloco(const json& item) {
  const auto& rounds = item["input"]["rounds"];
  const int workers = static_cast<int>(rounds[0].size());
  const settings given(workers,
                       {"protocol.kind=sync", "worker.local_steps=2", "optimizer.nesterov=true",
                        "optimizer.lr=" + item["params"]["outer_lr"].dump(),
                        "optimizer.momentum=" + item["params"]["outer_momentum"].dump()});
  pipeline server(given.training, {tensor_in(item["input"]["weights"])});
  for (const auto& changes : rounds) {
    for (int rank = 0; rank < workers; ++rank)
      server.judge({.head = {member::worker(rank)},
                    .seq = server.round(),
                    .version = server.version(),
                    .gradient = tensor_in(changes[rank])},
                   workers);
    REQUIRE(server.advance(workers));
    require_vector(item, server.model().parameters,
                   item["expected"]["weights"][server.version() - 1]);
  }
}

std::vector<uint8_t> from_hex(const std::string& text) {
  std::vector<uint8_t> bytes;
  for (size_t place = 0; place < text.size(); place += 2)
    bytes.push_back(static_cast<uint8_t>(std::stoi(text.substr(place, 2), nullptr, 16)));
  return bytes;
}

void check_sparse_encode(const json& item) {
  const auto x = tensor_in(item["input"]["x"]);
  const auto bytes = encode_sparse(kernels::top_k(x, x.size()).value(), form_in(item));
  CHECK(read_at<uint8_t>(bytes, 0, bytes.size()) == from_hex(item["expected"]["hex"]));
}

void check_sparse_decode(const json& item) {
  for (size_t index = 0; const auto& message : item["input"]["messages"]) {
    INFO(message["note"]);
    const auto& expected = item["expected"]["results"][index++];
    const auto entries =
        decode_sparse(bytes_of(from_hex(message["hex"])), item["params"]["d"], item["params"]["k"])
            .sparse;
    REQUIRE(!entries == expected.value("refused", false));
    if (entries)
      CHECK(*entries ==
            sparse_vector{item["params"]["d"], expected["indices"], floats_of(expected["values"])});
  }
}

} // namespace

TEST_CASE("the sparse form has the bytes that the manual gives, in each type") {
  // The form, the type, the size 4, the count 2 and the gaps 1 and 1 come before the values.
  const auto [type, hex] = GENERATE(table<std::string, std::string>({
      {"float32", "0100040201010000fe42000000c0"},
      {"bf16", "010104020101fe4200c0"},
      {"fp16", "010204020101f05700c0"},
      {"int8", "0104040201010000803f7ffe"},
      {"sign", "0105040201010000814202"},
  }));
  CAPTURE(type);
  check_sparse_encode({{"params", {{"type", type}}},
                       {"input", {{"x", {0.0, 127.0, 0.0, -2.0}}}},
                       {"expected", {{"hex", hex}}}});
}

TEST_CASE("compression matches its reference vectors", "[vectors]") {
  const std::map<std::string, void (*)(const json&)> checks{{"topk", check_topk},
                                                            {"sketch", check_sketch},
                                                            {"sketch_hash", check_sketch_hash},
                                                            {"local_step", check_worker},
                                                            {"feedback", check_worker},
                                                            {"server_step", check_server_step},
                                                            {"rounds", check_rounds},
                                                            {"topk_download", check_topk_download},
                                                            {"split", check_split},
                                                            {"sample", check_sample},
                                                            {"cast", check_cast},
                                                            {"int8", check_int8},
                                                            {"scaled_sign", check_scaled_sign},
                                                            {"diloco", check_diloco},
                                                            {"sparse_encode", check_sparse_encode},
                                                            {"sparse_decode", check_sparse_decode}};
  for (const auto& item : load_cases("compression.json")) {
    INFO(item["name"]);
    checks.at(item["op"])(item);
  }
}

} // namespace starling::test::compression_vectors_tests
