// Each marked line must fail to compile, and no other. They differ in type, since a compiler
// reports a template's failure once.
#include <pgutils/pgutils.h>

void misuse(pgutils::PgHelper helper, pgutils::Group& group, void* raw) {
  int fine = 0;
  const int constant = 0;
  std::vector<int> vector;
  const std::vector<int> fixed;
  std::vector<bool> bits;
  long double extended = 0;
  helper.allgather(constant, vector);
  helper.allreduce(constant);                             // output
  helper.allreduce(fine + 1);                             // output
  helper.allreduce(&constant);                            // output
  helper.allreduce(std::cref(fine));                      // output
  helper.allgather(fine, fixed);                          // output
  helper.allgather(fine, std::vector<int>(2));            // output
  helper.allgatherv(fine, &fixed, vector);                // output
  helper.recv(std::cref(vector), 0, 0);                   // output
  helper.recv(pgutils::wrap_tensor(&constant, 1), 0, 0);  // output
  group.broadcast(1.5);                                   // output
  group.allreduce(raw);                                   // needs a size
  group.allreduce(bits);                                  // contiguous
  group.allreduce(extended);                              // contiguous
  PGCHECK_THROW(fine);                                    // a work or a bool
}
