// The C++ interface of pgutils. It is header-only, and needs neither torch nor MPI.
#pragma once

#include <pgutils/ep.h>
#include <pgutils/helper.h>

#include <cstdlib>
#include <mutex>

namespace pgutils {
namespace detail {

PGUTILS_LOCAL inline std::shared_ptr<Group> standing(abi::Standing which) {
  // Those who hold a group get the same pointer again. Never freed: threads may outlive statics.
  struct Known {
    std::mutex mutex;
    std::weak_ptr<Group> groups[2];
  };
  static Known& known = *new Known;
  const abi::Api* const table = api();
  abi::Group* const handle = table->standing(which);
  if (!handle) return nullptr;
  const auto fresh = std::make_shared<Group>(table, handle);
  std::shared_ptr<Group> held;
  const std::lock_guard<std::mutex> lock(known.mutex);
  held = known.groups[int(which)].lock();
  if (held && *held == *fresh) return held;
  known.groups[int(which)] = fresh;
  return fresh;
}

// In lower case, without spaces at its ends.
inline std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  std::string text = value ? value : "";
  const char* const spaces = " \t\n\r\f\v";
  text.erase(text.find_last_not_of(spaces) + 1).erase(0, text.find_first_not_of(spaces));
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = char(letter - 'A' + 'a');
  }
  return text;
}

// The rule of pgutils._config.switch(), for a process that may have no Python.
inline bool switch_says_c10d() {
  const auto invalid = [](const char* name, const char* expected) {
    return ConfigError(std::string(name) + "='" + std::getenv(name) + "' is not valid: set it to " +
                       expected);
  };
  const std::string backend = variable("PGUTILS_BACKEND"), off = variable("TLLM_DISABLE_MPI");
  if (!backend.empty() && backend != "mpi" && backend != "c10d") {
    throw invalid("PGUTILS_BACKEND", "mpi or c10d");
  }
  if (off.empty() || off == "0" || off == "false" || off == "no" || off == "off") {
    return backend == "c10d";
  }
  if (off != "1" && off != "true" && off != "yes" && off != "on") {
    throw invalid("TLLM_DISABLE_MPI", "1/0, true/false, yes/no or on/off");
  }
  if (backend == "mpi") {
    throw ConfigError("PGUTILS_BACKEND=mpi conflicts with TLLM_DISABLE_MPI: unset one of them");
  }
  return true;
}

}  // namespace detail

// pgutils.world() and pgutils.local(); null before init and after shutdown. They need no GIL.
PGUTILS_LOCAL inline std::shared_ptr<Group> get_world_pg() {
  return detail::standing(abi::Standing::World);
}
PGUTILS_LOCAL inline std::shared_ptr<Group> get_local_pg() {
  return detail::standing(abi::Standing::Local);
}

// Set-up, and collective. Registers the two groups; without `local`, the ranks of this host.
PGUTILS_LOCAL inline void init_pg(const AnyGroup& world, const AnyGroup& local = nullptr) {
  const abi::Api* const api = detail::api();
  if (!world.group) throw ValueError("init_pg got a null world: pass a group");
  detail::check(api,
                api->init_pg(world.group->handle(), local.group ? local.group->handle() : nullptr));
}

// Whether the backend is MPI. Before init, or without import_api(): true unless the variables ask
// for c10d.
PGUTILS_LOCAL inline bool useMPI() {
  if (detail::g_api.load(std::memory_order_acquire)) {
    if (const auto world = get_world_pg()) return world->getBackendName() == "mpi";
  }
  return !detail::switch_says_c10d();
}

}  // namespace pgutils
