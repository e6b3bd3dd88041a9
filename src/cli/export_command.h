#pragma once

#include "jobs/export/export_job.h"

namespace temper::cli {

int run_export(const ExportOptions& options, bool json);

}  // namespace temper::cli
