#pragma once

#include "server/http/router.h"

namespace temper::web {

// The files of src/web/page. These files hold nothing of the user's, so they need no key.
void add_page_files(server::Router& router);

}  // namespace temper::web
