// The consumer without torch is a set of named scenarios, which consumer.cpp runs.
#pragma once

#include <map>

#include "expect.h"

using Numbers = std::vector<std::int64_t>;
using Scenario = void (*)(const std::shared_ptr<pgutils::Group>&, const Numbers&);

std::map<std::string, Scenario>& scenarios();

#define SCENARIO(name)                                                        \
  static void name(const std::shared_ptr<pgutils::Group>&, const Numbers&);   \
  static const bool name##_listed = scenarios().emplace(#name, name).second;  \
  static void name([[maybe_unused]] const std::shared_ptr<pgutils::Group>& g, \
                   [[maybe_unused]] const Numbers& args)
