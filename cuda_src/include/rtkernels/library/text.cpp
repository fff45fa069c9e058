// Strings, streams, and the rest of the C library. Python does all formatting and parsing.
#include <chrono>
#include <ostream>

using rtkernels::ask, rtkernels::Value;

namespace std {
string::string(const char* text) { append(text, strlen(text)); }
string::string(const char* text, size_t length) { append(text, length); }
string::string(size_t count, char letter) { resize(count, letter); }
string::string(const string& other) { append(other); }
string::~string() { free(text_); }
string& string::operator=(const string& other) { return this == &other ? *this : (clear(), append(other)); }

__noinline__ void string::reserve(size_t capacity) {
  if (capacity >= capacity_) text_ = (char*)realloc(text_, capacity_ = 2 * capacity + 1), text_[size_] = 0;
}
__noinline__ void string::resize(size_t size, char letter) {
  reserve(size);
#pragma unroll 1
  while (size_ < size) text_[size_++] = letter;
  text_[size_ = size] = 0;
}
__noinline__ string& string::append(const char* text, size_t length) {
  size_t start = size_, within = text - text_;  // it may be part of this string, which may move
  resize(size_ + length);
  return memcpy(text_ + start, within < start ? text_ + within : text, length), *this;
}
string string::substr(size_t start, size_t count) const {
  if (start > size_) rtkernels::raise("IndexError", "std::string::substr: position out of range");
  return string(text_ + start, std::min(count, size_ - start));
}
size_t string::find(const string& part, size_t start) const {
  for (; start + part.size_ <= size_; ++start)
    if (!strncmp(c_str() + start, part.c_str(), part.size_)) return start;
  return npos;
}
int string::compare(const string& other) const { return strcmp(c_str(), other.c_str()); }
size_t hash<string>::operator()(const string& text) const {
  size_t total = 0;
#pragma unroll 1
  for (char letter : text) total = total * 1099511628211ULL + letter;
  return total;
}

string __number_as_text(const Value& x) { return rtkernels::formatted(x.tag == rtkernels::REAL ? "%f" : "%s", {x}); }
int stoi(const string& text) { return int(stod(text)); }
double stod(const string& text) { return ask<double>("leading_number", text, true); }

ostream cout{1}, cerr{2}, clog{2};

__noinline__ ostream& ostream::write(const char* letters, size_t count) {
  string padded(std::max<int64_t>(exchange(next_width, 0) - int64_t(count), 0), filler);
  padded.append(letters, count);
  if (text) *text += padded;
  else rtkernels::print((FILE*)size_t(file), padded);
  return *this;
}
__noinline__ ostream& ostream::number(const Value& x) {
  char format[] = {'%', '.', '*', notation, 0};
  if (x.tag == rtkernels::REAL) return *this << rtkernels::formatted(format, {digits, x});
  return *this << rtkernels::formatted(base == 'x' ? "%llx" : "%s", {x});
}
ostream& ostream::operator<<(const char* letters) { return write(letters, strlen(letters)); }
ostream& ostream::operator<<(const void* address) { return *this << rtkernels::formatted("%p", {int64_t(address)}); }
ostream& ostream::operator<<(bool truth) {
  return *this << (spells_bools ? truth ? "true" : "false" : truth ? "1" : "0");
}
ostream& operator<<(ostream& stream, __manipulator change) {
  switch (change.what) {
    case __manipulator::NEWLINE: return stream << '\n';
    case __manipulator::DIGITS: stream.digits = change.value; break;
    case __manipulator::WIDTH: stream.next_width = change.value; break;
    case __manipulator::NOTATION: stream.notation = change.value; break;
    case __manipulator::BASE: stream.base = change.value; break;
    case __manipulator::FILLER: stream.filler = change.value; break;
    case __manipulator::BOOLS: stream.spells_bools = true; break;
  }
  return stream;
}

chrono::system_clock::time_point chrono::system_clock::now() { return {ask<int64_t>("nanoseconds")}; }
}  // namespace std

namespace rtkernels {
__noinline__ std::string Caster<std::string>::take() {
  size_t length;
  const char* text = take_text(length);
  return std::string(text, length);
}
__noinline__ std::string formatted(const char* format, std::initializer_list<Value> values) {
  return ask<std::string>("formatted", format, Value(values));
}
__noinline__ int print(FILE* file, const std::string& text) { return ask("write", size_t(file), text), text.size(); }
int print(char* buffer, size_t size, const std::string& text) {
  size_t kept = std::min(text.size(), size - 1);
  if (size) memcpy(buffer, text.data(), kept), buffer[kept] = 0;
  return text.size();
}
}  // namespace rtkernels

void exit(int status) { ask("leave", status), __trap(); }
void abort() { ask("leave"), __trap(); }
char* getenv(const char* name) {
  std::string value = ask<std::string>("environment", name);
  return value.empty() ? nullptr : strcpy((char*)malloc(value.size() + 1), value.c_str());
}
double atof(const char* text) { return ask<double>("leading_number", text, false); }
int atoi(const char* text) { return int(atof(text)); }

static uint64_t dice = 1;
int rand() { return (dice = dice * 6364136223846793005ULL + 1442695040888963407ULL) >> 33; }
void srand(unsigned seed) { dice = seed; }

time_t time(time_t* result) {
  time_t now = ask<int64_t>("nanoseconds") / 1000000000;
  return result ? *result = now : now;
}
size_t strftime(char* buffer, size_t size, const char* format, const tm* when) {
  return rtkernels::print(buffer, size, ask<std::string>("local_time", format, when->since_1970));
}
