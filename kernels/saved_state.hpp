#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>
#include <vector>

#include <starling/kernels/vector_math.hpp>
#include <starling/kernels/weights.hpp>

namespace starling {

/// What a checkpoint holds: tensors by name, none of which changes any more.
class saved_state {
public:
  /// No run counts this far, so sums of counts do not overflow.
  static constexpr int64_t count_max = int64_t{1} << 44U;

  /// For a tensor that is never written again, such as a snapshot.
  void share(const std::string& name, tensor values) {
    if (!values.empty())
      tensors_[name] = std::move(values);
  }

  void share(const std::string& prefix, const weights& model) {
    share(prefix + "values", model.parameters);
    share(prefix + "real_buffers", model.buffers.reals);
    share(prefix + "integer_buffers", model.buffers.integers);
  }

  void share(const std::string& prefix, const saved_state& inner) {
    for (const auto& [name, values] : inner.tensors_)
      share(prefix + name, values);
  }

  /// The inverse: all whose names begin with `prefix`, without that.
  saved_state under(const std::string& prefix) const {
    saved_state inner;
    for (const auto& [name, values] : tensors_)
      if (name.starts_with(prefix))
        inner.share(name.substr(prefix.size()), values);
    return inner;
  }

  /// For state that its owner goes on updating in place.
  void copy(const std::string& name, const tensor& values) {
    share(name, kernels::scaled(1, values));
  }

  void put(const std::string& name, const std::vector<int64_t>& numbers) {
    share(name, tensor::of(numbers));
  }

  /// Empty if there is none of that name. Throws unless it is that, or like `model` in size and
  /// type; it comes on `model`'s device, and may be written to.
  tensor like(const std::string& name, const tensor& model) const {
    auto values = find(name, model.type());
    if (!values.empty() && values.size() != model.size())
      refuse(name);
    if (values.empty() || values.type() == dtype::int64)
      return values;
    return kernels::scaled(1, values.to(model.where()));
  }

  /// Throws unless all of it is there, and finite: the parameters too, if it `has_values`.
  weights like(const std::string& prefix, const weights& model, bool has_values = true) const {
    weights loaded{
        .parameters = like(prefix + "values", model.parameters),
        .buffers = {.reals = like(prefix + "real_buffers", model.buffers.reals),
                    .integers = like(prefix + "integer_buffers", model.buffers.integers)}};
    if (loaded.parameters.empty() == has_values || !flat_sizes::of(model).fit(loaded.buffers))
      throw std::runtime_error("the checkpoint lacks part of " + prefix + "*; start afresh");
    if (!loaded.are_finite())
      throw std::runtime_error("the checkpoint's " + prefix +
                               "* is not finite; remove it to resume from an earlier one");
    return loaded;
  }

  /// Empty if there are none. Throws unless they come in groups of `group`.
  std::vector<int64_t> numbers(const std::string& name, size_t group = 1) const {
    const auto values = find(name, dtype::int64);
    if (values.size() % group != 0)
      refuse(name);
    return {values.data<int64_t>(), values.data<int64_t>() + values.size()};
  }

  int64_t number(const std::string& name) const {
    const auto all = numbers(name);
    return all.empty() ? 0 : all.front();
  }

  /// As `numbers`, and throws unless each is from 0 to `max`.
  std::vector<int64_t> counts(const std::string& name, size_t group = 1,
                              int64_t max = count_max) const {
    auto all = numbers(name, group);
    if (std::ranges::any_of(all, [max](int64_t next) { return next < 0 || next > max; }))
      refuse(name);
    return all;
  }

  int64_t count(const std::string& name, int64_t max = count_max) const {
    const auto all = counts(name, 1, max);
    return all.empty() ? 0 : all.front();
  }

  /// Unchecked, for a payload.
  tensor any(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? tensor() : found->second;
  }

  [[noreturn]] static void refuse(const std::string& name) {
    throw std::runtime_error("the checkpoint's " + name + " does not fit this run; start afresh");
  }

  const std::map<std::string, tensor>& tensors() const { return tensors_; }
  std::map<std::string, tensor>& tensors() { return tensors_; }

private:
  tensor find(const std::string& name, dtype type) const {
    auto values = any(name);
    if (!values.empty() && values.type() != type)
      refuse(name);
    return values;
  }

  std::map<std::string, tensor> tensors_;
};

} // namespace starling
