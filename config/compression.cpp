#include <cmath>

#include <starling/config/compression.hpp>

namespace starling::config {
namespace {

using enum codec_kind;

struct portion_form {
  using type = portion;

  static std::optional<type> parse(const value& given) {
    const auto amount = real{.max = 1e12, .excludes_min = true}.parse(given);
    if (!amount || (*amount > 1 && *amount != std::floor(*amount)))
      return std::nullopt;
    return type{*amount};
  }

  static std::string expected() { return "a fraction below 1, such as 0.01, or a whole count"; }
  static value show(type k) {
    return k.amount < 1 ? value(k.amount) : value(static_cast<int64_t>(k.amount));
  }
};

void read_portions(const section& keys, compression_table& table) {
  const auto download_k =
      keys.only_with(table.has_sparse_download(), R"(download = "topk" or "sparseloco")")
          .find("download_k", portion_form{});
  const auto users = keys.only_with(
      table.is_sparse() || (table.has_sparse_download() && !download_k),
      R"(kind = "local_topk", "true_topk", "sketch" or "sparseloco", or download = "topk" without )"
      "download_k");
  if (table.kind == sparseloco) {
    table.k = users.get("k", portion_form{}, {1.0 / 32});
    // A step has the choices of several workers.
    const double wider = table.k.amount < 1 ? std::min(4 * table.k.amount, 0.999) : table.k.amount;
    table.download_k = download_k.value_or(portion{wider});
    return;
  }
  table.k = users.find("k", portion_form{}).value_or(table.k);
  table.download_k = download_k.value_or(table.k);
  if (!users.has("k"))
    users.refuse("k", "is missing; say how many values to keep, such as k = 0.01 for 1% of them");
}

void read_sketch(const section& keys, compression_table& table) {
  table.rows = keys.get("rows", whole{.min = 1, .max = 16}, table.rows);
  table.columns = keys.get("columns", whole{.min = 1, .max = 250'000'000}, table.columns);
  if (!keys.has("columns"))
    keys.refuse("columns", "is missing; give the width of the table, such as 5000 for k = 500");
}

void read_feedback(const section& keys, compression_table& table) {
  const bool is_on = keys.only_with(table.kind != none, "a `kind` of compression")
                         .get("error_feedback", boolean{}, true);
  if (!is_on && table.selects_at_server())
    keys.refuse("error_feedback",
                "the server selects from the error that it keeps; remove this key, or use "
                R"(kind = "local_topk")");
  if (!is_on && table.kind == sign)
    keys.refuse("error_feedback",
                R"(signs alone need not converge; remove this key, or use kind = "int8")");
  if (!is_on && (table.kind == int4 || table.kind == sparseloco))
    keys.refuse("error_feedback",
                R"(every small value would be dropped for good; remove this key, or use "int8")");
  table.keeps_residual = is_on && table.kind != none && !table.selects_at_server();
  table.max_error_age = keys.only_with(table.keeps_residual, "error feedback at the workers")
                            .find("max_error_age", whole{.min = 1});
}

std::vector<choice<codec_kind>> or_rounded(std::vector<choice<codec_kind>> choices) {
  choices.insert(choices.end(), {{"int8", int8}, {"bf16", bf16}, {"fp16", fp16}});
  return choices;
}

} // namespace

size_t portion::of(size_t size) const {
  // 0.29 x 100 comes to just under 29.
  const double count = amount < 1 ? amount * static_cast<double>(size) * (1 + 1e-12) : amount;
  return std::max<size_t>(1, static_cast<size_t>(count));
}

std::vector<choice<codec_kind>> built_in_codecs() {
  return or_rounded({{"none", none},
                     {"local_topk", local_topk},
                     {"true_topk", true_topk},
                     {"sketch", sketch, {"rows", "columns"}},
                     {"sign", sign},
                     {"sparseloco", sparseloco},
                     {"int4", int4}});
}

compression_table read_compression(const section& keys) {
  compression_table table;
  const auto upload = keys.pick("kind", registered<custom_codec>::after(built_in_codecs(), custom));
  table.kind = upload.meaning;
  if (table.kind == custom)
    table.custom = registered<custom_codec>::read(keys, upload.name);
  table.download = keys.choose(
      "download",
      or_rounded(
          {{"exact", none}, {"topk", local_topk}, {"sparseloco", sparseloco}, {"int4", int4}}),
      table.kind == sparseloco ? "sparseloco" : "exact");
  read_portions(keys, table);
  table.values = keys.only_with(table.kind == local_topk || table.download == local_topk,
                                R"(kind = "local_topk" or download = "topk")")
                     .choose("values", or_rounded({{"float32", none}}));
  const bool has_int4 = table.kind == int4 || table.download == int4;
  const bool has_int8 = table.kind == int8 || table.download == int8 || table.values == int8;
  table.block_size = keys.only_with(has_int8 || has_int4, "int8 or int4")
                         .get("block_size", whole{.min = 1}, table.block_size);
  if (has_int4 && table.block_size % 2 != 0)
    keys.refuse("block_size", "two int4 values share a byte; use an even number");
  if (table.kind == sketch)
    read_sketch(keys, table);
  read_feedback(keys, table);
  return table;
}

} // namespace starling::config
