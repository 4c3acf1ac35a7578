#include <atomic>
#include <filesystem>

#include <fcntl.h>
#include <sys/mman.h>

#include <fmt/format.h>

#include <starling/runtime/transport/admission/token.hpp>
#include <starling/runtime/transport/bypass/shared_rings.hpp>
#include <starling/runtime/transport/frames/frames.hpp>

namespace starling::wire {

/// All zero at first. The counts are of all bytes ever, and each has a cache line of its own.
struct shared_rings::ring {
  alignas(64) std::atomic<uint64_t> written;
  std::atomic<uint8_t> is_reader_called; ///< The bell has rung, and its turn has yet to begin.
  alignas(64) std::atomic<uint64_t> read;
  std::atomic<uint8_t> is_writer_waiting;
  alignas(64) std::array<char, ring_bytes> bytes;
};

namespace {

/// Memory that shrank would kill whoever touched it.
constexpr int seals = unsigned{F_SEAL_SHRINK} | unsigned{F_SEAL_GROW} | unsigned{F_SEAL_SEAL};
constexpr auto bad_count = "it has miscounted the bytes in shared memory";

std::string name_of(const bypass_offer& offer) {
  return "starling-" + to_hex({offer.ticket.data(), offer.ticket.size()});
}

} // namespace

std::unique_ptr<shared_rings> shared_rings::make(bypass_offer& offer, doorbell bell) {
  file_descriptor file(memfd_create(name_of(offer).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(file.get(), 2 * sizeof(ring)) != 0 || fcntl(file.get(), F_ADD_SEALS, seals) != 0)
    return nullptr;
  offer.process = getpid();
  offer.descriptor = file.get();
  auto made = map(file, true, std::move(bell));
  if (made)
    made->file_ = std::move(file);
  return made;
}

// The other end may be on another machine, and could name any file here. Only a process that may
// read the maker's descriptors knows the memory's name.
std::unique_ptr<shared_rings> shared_rings::open(const bypass_offer& offer, doorbell bell) {
  const auto path = fmt::format("/proc/{}/fd/{}", +offer.process, +offer.descriptor);
  std::error_code is_out_of_reach;
  if (std::filesystem::read_symlink(path, is_out_of_reach) !=
      fmt::format("/memfd:{} (deleted)", name_of(offer)))
    return nullptr;
  const file_descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  const bool is_sound =
      fcntl(file.get(), F_GET_SEALS) == seals && lseek(file.get(), 0, SEEK_END) == 2 * sizeof(ring);
  return is_sound ? map(file, false, std::move(bell)) : nullptr;
}

std::unique_ptr<shared_rings> shared_rings::map(const file_descriptor& file, bool is_maker,
                                                doorbell bell) {
  void* first = mmap(nullptr, 2 * sizeof(ring), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (first == MAP_FAILED)
    return nullptr;
  madvise(first, 2 * sizeof(ring), MADV_DONTFORK);
  auto made = std::make_unique<shared_rings>();
  made->mapping_ = {first, [](void* own) { munmap(own, 2 * sizeof(ring)); }};
  made->in_ = static_cast<ring*>(first) + (is_maker ? 0 : 1);
  made->out_ = static_cast<ring*>(first) + (is_maker ? 1 : 0);
  made->bell_ = std::move(bell);
  return made;
}

bool shared_rings::begin_turn() {
  file_ = {};
  written_before_turn_ = written_;
  in_->is_reader_called = 0; // First, so that whatever this turn misses rings again.
  readable_end_ = in_->written;
  return readable_end_ != read_;
}

size_t shared_rings::read(std::span<char> room) {
  if (readable_end_ - read_ > ring_bytes)
    throw protocol_error(bad_count);
  auto rest = std::span<const char>(in_->bytes).subspan(read_ % ring_bytes);
  rest = take(rest, readable_end_ - read_);
  const size_t count = copy_front(rest, room);
  in_->read = read_ += count;
  if (count == 0 && in_->is_writer_waiting.exchange(0) != 0)
    bell_();
  return count;
}

// A count that makes no sense leaves no room, so the connection falls silent and is cut.
size_t shared_rings::free_bytes() const {
  return ring_bytes - std::min<uint64_t>(written_ - out_->read, ring_bytes);
}

void shared_rings::put(std::span<const char>& bytes) {
  while (!bytes.empty() && free_bytes() > 0) {
    auto rest = std::span(out_->bytes).subspan(written_ % ring_bytes);
    out_->written = written_ += copy_front(bytes, take(rest, free_bytes()));
  }
}

void shared_rings::write(std::span<const char> head, std::span<const char> body) {
  for (auto part : {head, body}) {
    if (overflow_.empty())
      put(part);
    overflow_.insert(overflow_.end(), part.begin(), part.end());
  }
  if (!overflow_.empty())
    out_->is_writer_waiting = 1;
  if (out_->is_reader_called.exchange(1) == 0)
    bell_();
}

bool shared_rings::has_room() {
  if (!overflow_.empty())
    write(std::exchange(overflow_, {}), {});
  // After a ring's worth, the I/O thread gets back to the other connections.
  if (overflow_.empty() && free_bytes() > chunk_bytes + chunk_bytes / 8 &&
      written_ - written_before_turn_ < ring_bytes)
    return true;
  out_->is_writer_waiting = 1;
  write({}, {}); // The reader's next turn ends with the bell.
  return false;
}

} // namespace starling::wire
