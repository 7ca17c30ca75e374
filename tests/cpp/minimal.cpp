// A small consumer. It runs with no Python, and prints what useMPI() makes of the variables.
#include <pgutils/pgutils.h>

#include <cstdio>

std::vector<int> schedule(const std::vector<int>& mine) {
  const auto world = pgutils::get_world_pg();
  const pgutils::PgHelper helper{world};
  std::vector<std::size_t> sizes(world->getSize());
  PGCHECK_THROW(helper.allgather(mine.size(), sizes));
  std::size_t total = mine.size();
  PGCHECK_THROW(helper.allreduce(total));
  std::vector<int> all(total);
  PGCHECK_THROW(helper.allgatherv(mine, all, std::cref(sizes)));
  return all;
}

int main(int argc, char**) {
  try {
    if (argc > 1) schedule({});
    std::puts(pgutils::useMPI() ? "True" : "False");
  } catch (const pgutils::ConfigError& error) {
    std::puts(error.what());
  }
}
