#include "base/openmp.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace pgcore {

namespace {

// The kernel's PF_FORKNOEXEC, which also knows of a fork from before this library was loaded.
bool forked_without_exec() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  char line[512] = {};
  if (std::FILE* const file = std::fopen("/proc/self/stat", "re")) {
    line[std::fread(line, 1, sizeof line - 1, file)] = 0;
    std::fclose(file);
  }
  const char* const fields = std::strrchr(line, ')');
  unsigned flags = 0;
  return !fields || std::sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 ||
         (flags & kForkedWithoutExec);
}

const pid_t g_unforked_process = forked_without_exec() ? 0 : getpid();

}  // namespace

bool OpenMp::load() {
  const auto bind = [](auto& entry, const char* name) {
    entry = reinterpret_cast<std::decay_t<decltype(entry)>>(dlsym(RTLD_DEFAULT, name));
    return entry != nullptr;
  };
  return bind(parallel_, "GOMP_parallel") && bind(in_parallel_, "omp_in_parallel") &&
         bind(max_threads_, "omp_get_max_threads") && bind(thread_count_, "omp_get_num_threads") &&
         bind(thread_index_, "omp_get_thread_num") && bind(place_count_, "omp_get_num_places") &&
         bind(place_size_, "omp_get_place_num_procs") &&
         bind(place_cpus_, "omp_get_place_proc_ids");
}

const OpenMp* OpenMp::find() {
  static std::atomic<const OpenMp*> found{nullptr};  // never freed: helpers may outlive main
  if (OpenMp runtime; !found && runtime.load()) found = new OpenMp(runtime);
  return found;
}

std::vector<int> OpenMp::places() const {
  std::vector<int> cpus;
  for (int place = 0; place < place_count_(); ++place) {
    const std::size_t before = cpus.size();
    cpus.resize(before + place_size_(place));
    place_cpus_(place, cpus.data() + before);
  }
  return cpus;
}

bool OpenMp::can_run() { return g_unforked_process == getpid(); }

}  // namespace pgcore
