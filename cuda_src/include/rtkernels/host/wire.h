// How host code talks to Python. It writes a request on "the wire", a buffer of 8-byte words, and reads the answer
// from the same place. rtkernels/cpp_extension/wire.py is the other end, and library/wire.cpp has the bodies.
#pragma once
#include <stdint.h>
#include <string.h>

#include <utility>

namespace rtkernels {
// A Python object that C++ refers to. All after `exposed` describe a tensor, and only Python writes them.
struct Held {
  int64_t references;
  int64_t exposed;  // whether its data pointer was taken
  char* data;
  int64_t dtype, device_type, device_index, dim;
  int64_t shape[57];  // the sizes, and right after them the strides
};
extern Held nothing;  // an undefined tensor, and None

// Each value that goes to Python starts with one of these. Python's answers have a known type, and so no tags.
enum Tag {
  NONE, BOOL, INT, UNSIGNED, REAL, TEXT, HELD, LIST, TUPLE, DICT, DTYPE, DEVICE, OPTIONS, FORMAT, LAYOUT, SLICE,
  ELLIPSIS, INSTANCE, ENUM, FUNCTION, ACCESSOR,
  // These never reach the wire. Their values point to items that lie `third` bytes apart.
  ABSENT, INTS, REALS, HELDS, VALUES
};

// Any argument of one of torch's operators. A type joins in by having a method `to_value`.
struct Value {
  int64_t tag, first, second, third;
  constexpr explicit Value(Tag tag, int64_t first = 0, int64_t second = 0, int64_t third = 0)
      : tag(tag), first(first), second(second), third(third) {}
  template <class T, std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>, int> = 0> Value(T number) {
    if constexpr (std::is_floating_point_v<T>) tag = REAL, first = __double_as_longlong(number);
    else tag = tag_of(number), first = int64_t(number);
  }
  template <class T, class = decltype(&T::to_value)> Value(const T& object) : Value(object.to_value()) {}
  Value(const char* text) : tag(TEXT), first(int64_t(text)), second(-1) {}
  Value(std::initializer_list<Value> items) : Value(VALUES, int64_t(items.begin()), items.size(), sizeof(Value)) {}
  template <class C, class T = std::remove_cvref_t<decltype(*std::declval<const C&>().data())>, Tag = Tag(C::is_list)>
  Value(const C& items) : Value(list_tag<T>(), int64_t(items.data()), items.size(), sizeof(T)) {}

 private:
  template <class T> static constexpr Tag tag_of(T) {
    if constexpr (std::is_enum_v<T> && !std::is_convertible_v<T, int>) return wire_tag(T());
    else return std::is_same_v<T, bool> ? BOOL : std::is_unsigned_v<T> ? UNSIGNED : INT;
  }
  template <class T> static constexpr Tag list_tag() {
    if constexpr (std::is_integral_v<T>) return INTS;
    else if constexpr (std::is_floating_point_v<T>) return REALS;
    else return T::list_tag;
  }
};
extern const Value absent;  // an argument that was left out

void put_word(int64_t word);
void put_words(int64_t first, int64_t second);
void put_text(const char* text, int64_t length = -1);
void put_value(const Value& value);
int64_t take_word();
double take_real();
Held* take_held();  // with one more reference
const char* take_text(size_t& length);  // valid until the next request
void open_request(const char* service);
void send_request();

// How a C++ type crosses: `describe` names it to Python, `put` writes one, and `take` reads one.
template <class T, class = void> struct Caster;
template <class T> using CasterOf = Caster<std::decay_t<const T>>;
template <class T> void put(const T& value) { CasterOf<T>::put(value); }

// Has the Python function of that name in services.py answer.
template <class Result, class... A> __noinline__ Result request(const char* service, A... arguments) {
  open_request(service);
  Caster<Result>::describe();
  (rtkernels::put(arguments), ...);
  send_request();
  return Caster<Result>::take();
}
// Arrays of letters decay first, or each length would be one more function to compile.
template <class T> using Passed = std::conditional_t<std::is_array_v<T>, const char*, const T&>;
template <class Result = void, class... A> Result ask(const char* service, const A&... arguments) {
  return request<Result, Passed<A>...>(service, arguments...);
}

template <> struct Caster<void> {
  static void describe() { put_text("None"); }
  static void take() {}
};
template <> struct Caster<Value> {
  static void put(const Value& value) { put_value(value); }
};
template <> struct Caster<const char*> {
  static void describe() { put_text("str"); }
  static void put(const char* text) { text ? put_text(text) : put_word(NONE); }
};
template <> struct Caster<char*> : Caster<const char*> {};
template <> struct Caster<std::nullptr_t> {
  static void put(std::nullptr_t) { put_word(NONE); }
};
template <class T> struct Caster<T, std::enable_if_t<std::is_floating_point_v<T>>> {
  static void describe() { put_text("float"); }
  static void put(T number) { put_words(REAL, __double_as_longlong(number)); }
  static T take() { return take_real(); }
};
template <class T> struct Caster<T, std::enable_if_t<std::is_integral_v<T>>> {
  static constexpr bool is_bool = std::is_same_v<T, bool>, is_signed = std::is_signed_v<T>;
  static void describe() {
    put_text(is_bool ? "bool" : sizeof(T) == 8 ? (is_signed ? "int64" : "uint64") : is_signed ? "int32" : "uint32");
  }
  static void put(T number) { put_words(is_bool ? BOOL : is_signed ? INT : UNSIGNED, number); }
  static T take() { return T(take_word()); }
};

// A counted reference to a Python object. Python drops the object some time after the last one has gone.
struct Reference {
  Held* held;
  Reference() : held(&nothing) {}
  explicit Reference(Held* counted) : held(counted) {}
  Reference(const Reference& other) : held(other.held) { ++held->references; }
  ~Reference() { --held->references; }
  Reference& operator=(const Reference& other) {
    ++other.held->references, --held->references;
    return held = other.held, *this;
  }
  Value to_value() const { return Value(HELD, int64_t(held)); }
  static constexpr Tag list_tag = HELDS;
};

// Ends the call from Python with an error. `kind` is a name such as "ValueError".
[[noreturn]] void raise(const char* kind, const char* message);
}  // namespace rtkernels
