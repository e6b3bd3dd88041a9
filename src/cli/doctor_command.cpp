#include "cli/commands.h"
namespace temper::cli {
int run_doctor(const DeviceOptions&, bool) { return 1; }
}  // namespace temper::cli
