#include "runtime/grammar/schema/formats.h"

#include <map>
#include <utility>

namespace lockstep::grammar {
namespace {

using Formats = std::map<std::string, Format, std::less<>>;

void add_times(Formats& formats) {
  const std::string day =
      R"((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|)"
      R"(02-(0[1-9]|1\d|2[0-8]))";
  const std::string leap_year =
      R"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)";
  const std::string date = R"((?!0000)(\d{4}-()" + day + ")|(" + leap_year + ")-02-29)";
  const std::string clock = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = clock + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + clock + ")";
  formats["date"] = {date};
  formats["time"] = {time};
  formats["date-time"] = {date + "T" + time};
  formats["duration"] = {
      R"(P(\d{1,4}W|(?=.)(\d{1,4}Y)?(\d{1,4}M)?(\d{1,5}D)?(T(?=.)(\d{1,5}H)?(\d{1,5}M)?(\d{1,7}S)?)?))"};
}

void add_addresses(Formats& formats) {
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string ipv4 = octet + R"((\.)" + octet + "){3}";
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int min, int max) {
    if (max == 0) return std::string();
    return fmt::format("({0}(:{0}){{{1},{2}}}){3}", group, std::max(min, 1) - 1, max - 1,
                       min == 0 ? "?" : "");
  };
  std::string ipv6 = "(" + groups(8, 8);
  for (int i = 0; i < 8; ++i) ipv6 += "|" + groups(i, i) + "::" + groups(0, 7 - i);
  ipv6 += ")";
  formats["ipv4"] = {ipv4};
  formats["ipv6"] = {ipv6};
  formats["ipv4interface"] = {ipv4 + R"((/(3[0-2]|[12]?\d))?)"};
  formats["ipv6interface"] = {ipv6 + R"((/(12[0-8]|1[01]\d|[1-9]?\d))?)"};

  // A network has no host bits.
  std::string network = R"(0\.0\.0\.0/0)";
  for (int bits = 1; bits <= 32; ++bits) {
    network += "|";
    for (int i = 0; i < (bits - 1) / 8; ++i) network += octet + R"(\.)";
    network += "(0";
    const int step = 1 << (32 - bits) % 8;
    for (int value = step; value < 256; value += step) network += "|" + std::to_string(value);
    network += ")";
    for (int i = 0; i < (32 - bits) / 8; ++i) network += R"(\.0)";
    network += "/" + std::to_string(bits);
  }
  formats["ipv4network"] = {network};
  network = "::/0|" + ipv6 + "/128";
  for (int i = 1; i < 8; ++i) network += fmt::format("|{}::/{}", groups(1, i), 16 * i);
  formats["ipv6network"] = {network};
  for (const std::string kind : {"", "interface", "network"}) {
    formats["ipvany" + (kind.empty() ? "address" : kind)] = {formats["ipv4" + kind].regex + "|" +
                                                             formats["ipv6" + kind].regex};
  }
}

void add_names(Formats& formats) {
  const std::string label = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string email = R"([\w%+-]+(\.[\w%+-]+)*@)" + host + R"(\.[a-zA-Z]{2,})";
  // One limit on the whole keeps each part within its own.
  formats["hostname"] = formats["idn-hostname"] = {host, 63};
  formats["email"] = formats["idn-email"] = {email, 64};
  formats["name-email"] = {"[a-zA-Z]+( [a-zA-Z]+)* <" + email + ">|" + email, 64};

  const std::string rest = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)";
  const std::string fragment = "(#" + rest + ")?";
  const std::string port = R"((:([1-9]\d{0,3}|[1-5]\d{4}))?)";
  const std::string uri = "([a-z][a-z0-9+]{0,15}://" + host + port + "([/?]" + rest +
                          R"()?|(mailto|urn|tel):\w)" + rest + ")" + fragment;
  formats["uri"] = formats["iri"] = formats["url"] = formats["multi-host-uri"] = {uri};
  formats["uri-reference"] =
      formats["iri-reference"] = {uri + R"(|(?!//)[\w.~-]*([/?])" + rest + ")?" + fragment};
  const std::string pointer = "(/([^/~]|~[01])*)*";
  formats["json-pointer"] = {pointer};
  formats["relative-json-pointer"] = {R"((0|[1-9]{1,4})(#|)" + pointer + ")"};
  formats["uri-template"] = {
      R"(([\w.~!#$&()*+,;=:@/?-]|%[0-9a-fA-F]{2}|\{[+#./;?&]?[a-zA-Z]\w*\*?(,[a-zA-Z]\w*\*?)*\})*)"};
}

// The patterns that Python, ECMAScript and Rust all compile, with groups three deep.
std::string patterns() {
  std::string range;
  for (const auto& [first, last] : {std::pair{'0', '9'}, {'A', 'Z'}, {'a', 'z'}}) {
    for (char low = first; low <= last; ++low) range += fmt::format("{0}-[{0}-{1}]|", low, last);
  }
  std::string count = R"(0|[1-9]\d?|(0|[1-9]\d?),|\d,[1-9]\d{1,2}|[1-9]\d,[1-9]\d\d)";
  for (int min = 0; min <= 9; ++min) count += fmt::format("|{0},[{0}-9]", min);
  for (int tens = 1; tens <= 8; ++tens) count += fmt::format(R"(|{}\d,[{}-9]\d)", tens, tens + 1);
  const std::string escape = R"(\\[dDsSwWnrt.*+?()\[\]{}|^$\\/])";
  const std::string member = range + escape + R"(|\\-|[^\x00-\x1f\\\[\]^&~|-])";
  const std::string atom =
      escape + R"(|[^\x00-\x1f\\\[\]^$*+?(){}|]|\[\^?()" + member + R"()+-?\])";
  std::string pattern;
  for (int depth = 0; depth <= 3; ++depth) {
    const std::string group = depth == 0 ? "" : R"(|\((\?:)?)" + pattern + R"(\))";
    pattern = fmt::format(R"(([|^$]|\\b|({}{})(([*+?]|\{{({})\}})\??)?)*)", atom, group, count);
  }
  return pattern;
}

Formats all_formats() {
  Formats formats;
  add_times(formats);
  add_addresses(formats);
  add_names(formats);
  const std::string hex = "[0-9a-fA-F]";
  formats["uuid"] = {fmt::format("{0}{{8}}(-{0}{{4}}){{3}}-{0}{{12}}", hex)};
  for (int version = 1; version <= 8; ++version) {
    formats["uuid" + std::to_string(version)] = {
        fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89abAB]{0}{{3}}-{0}{{12}}", hex, version)};
  }
  const auto base64 = [](std::string_view digit) {
    return fmt::format("({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?", digit);
  };
  formats["base64"] = formats["byte"] = {base64("[A-Za-z0-9+/]")};
  formats["base64url"] = {base64(R"([\w-])")};
  formats["regex"] = {patterns()};
  formats["fraction"] = {R"(-?(0|[1-9]\d{0,17})(/[1-9]\d{0,17})?)"};
  return formats;
}

}  // namespace

std::optional<Format> find_format(std::string_view name) {
  static const Formats formats = all_formats();
  const auto found = formats.find(name);
  return found == formats.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace lockstep::grammar
