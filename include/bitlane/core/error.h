#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace bitlane {

/// The base class of bitlane's exceptions. It is thrown directly for a CUDA or self-check failure.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Thrown for an invalid argument, before anything is written. The message names the argument, the
/// rule and the value.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// Thrown for a valid call that the forced variant, this GPU or this build cannot run.
class UnsupportedProblemError : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string str_cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Exception = ArgumentError, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Exception(str_cat(parts...));
}

/// Throws `Exception` with the concatenation of `parts` unless `condition` holds. The message is
/// formatted only on failure, so a check adds negligible overhead to the launch path.
template <class Exception = ArgumentError, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail<Exception>(parts...);
  }
}

}  // namespace bitlane
